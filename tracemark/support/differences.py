"""Measures how far one tensor is from another, and says how far each precision may leave it."""

import math
import re
from dataclasses import dataclass

import numpy as np

from tracemark.support.arrays import Array

_MASKED = -1e4
"""The largest value that counts as a mask's fill, which says nothing of the size of the other values."""
_WIDE_FILL = -1e8


@dataclass(frozen=True, slots=True, order=True)
class Precision:
    """The relative error that one op, and a whole run, may have in a precision. Coarser ones are greater."""

    local: float
    accumulated: float
    epsilon: float
    is_narrow: bool = False
    is_quantized: bool = False


EXACT = Precision(1e-7, 1e-6, 2.0**-52)
SINGLE = Precision(1e-4, 1e-3, 2.0**-23)
_PRECISIONS = {
    "fp32": SINGLE,
    "fp16": Precision(1e-2, 2e-2, 2.0**-10, is_narrow=True),
    "bf16": Precision(5e-2, 1e-1, 2.0**-7, is_narrow=True),
    "int8": Precision(0.15, 0.3, SINGLE.epsilon, is_narrow=True, is_quantized=True),
    "fp8": Precision(0.15, 0.3, SINGLE.epsilon, is_narrow=True, is_quantized=True),
    "int4": Precision(0.3, 0.6, SINGLE.epsilon, is_narrow=True, is_quantized=True),
}
_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8": "fp8"}
_NAME = re.compile("|".join([*_PRECISIONS, *_SPELLINGS]))


@dataclass(frozen=True, slots=True)
class Tolerance:
    limit: float
    atol: float
    is_averaged: bool
    """Whether the root mean square of the errors counts, rather than the largest."""
    is_narrow: bool


def named_precision(text: str) -> Precision:
    """Return the precision that a text such as "int8-dynamic" or "float16" names."""
    found = _NAME.search(text)
    return _PRECISIONS[_SPELLINGS.get(found[0], found[0])] if found else EXACT


def is_integral(array: Array) -> bool:
    return array.dtype.kind in "biu"


def error_of(expected: Array, found: Array, tolerance: Tolerance, slack: Array | None = None) -> float:
    """Return the error of `found`, ignoring differences within `slack`.

    For floats it is |found - expected| / (|expected| + the RMS of expected), and otherwise the share that differ.
    """
    if expected.shape != found.shape:
        return math.inf
    if not expected.size or np.array_equal(expected, found):
        return 0.0
    if is_integral(expected):
        return float(np.mean(expected != found))
    errors, sizes = _errors(expected, found, tolerance, slack)
    if tolerance.is_averaged:
        error = _root_mean_square(errors) / (_root_mean_square(sizes) or 1.0)
    else:
        error = float((errors / _scaled(sizes)).max())
    return math.inf if math.isnan(error) else error


def worst_element(expected: Array, found: Array, tolerance: Tolerance) -> str:
    """Describe the element that is furthest from its expected value."""
    if expected.shape != found.shape:
        return f"its shape is {list(found.shape)}, where {list(expected.shape)} is expected"
    if is_integral(expected):
        errors = expected != found
    else:
        errors, sizes = _errors(expected, found, tolerance, None)
        errors = errors / _scaled(sizes)
    index = tuple(map(int, np.unravel_index(np.argmax(errors), expected.shape)))
    theirs, ours = (one[index] if is_integral(one) else f"{float(one[index]):.7g}" for one in (expected, found))
    return f"at {list(index)} it gives {ours}, where {theirs} is expected"


def _errors(expected: Array, found: Array, tolerance: Tolerance, slack: Array | None) -> tuple[Array, Array]:
    """Return the absolute errors, and the magnitudes that they are relative to, which are 0 at a mask's fill."""
    dtype = np.float64 if expected.dtype == np.float64 else np.float32
    expected, found = (np.atleast_1d(one.astype(dtype, copy=False)) for one in (expected, found))
    errors, sizes = np.abs(found - expected), np.abs(expected)
    if not (expected.min() > _MASKED and np.isfinite(errors.max())):
        is_odd = ~(np.isfinite(expected) & np.isfinite(found))
        errors[is_odd] = np.where((expected == found) | np.isnan(expected) & np.isnan(found), 0, np.inf)[is_odd]
        is_masked = expected <= _MASKED
        # A narrow type cannot hold the fill of a wide one, so a smaller fill stands for it.
        is_wide = np.minimum(expected, np.where(is_odd, 0, found)) <= _WIDE_FILL
        margin = np.where(is_wide & tolerance.is_narrow, np.inf, tolerance.limit * np.where(is_odd, 0, sizes))
        is_fill = (
            is_masked
            & (found <= _MASKED)
            & (errors <= margin)
            & (expected <= 0.5 * expected.min(where=is_masked, initial=0))
        )
        errors[is_fill] = 0
        sizes[is_fill | is_odd] = 0
    if slack is not None or tolerance.atol:
        errors = np.maximum(errors - (tolerance.atol + (0 if slack is None else slack)), 0)
    return errors, sizes


def _scaled(sizes: Array) -> Array:
    """Return the divisor of each error. Against nothing but zeros, an error is absolute."""
    return sizes + (_root_mean_square(sizes) or 1.0)


def _root_mean_square(array: Array) -> float:
    peak = float(array.max())
    if not 0 < peak < math.inf:
        return peak
    return peak * math.sqrt(np.mean(np.square(array / peak)))
