"""How large an error may be, which follows from the narrowest precision that went into a result."""

import math
import re
from dataclasses import dataclass

from tracemark.debugging.probing.subject import Execution
from tracemark.errors import UsageError


@dataclass(frozen=True, slots=True, order=True)
class Precision:
    """Coarser ones are greater."""

    local: float
    accumulated: float
    epsilon: float
    is_narrow: bool = False
    is_quantized: bool = False


EXACT = Precision(1e-7, 1e-6, 2.0**-52)
_SINGLE = Precision(1e-4, 1e-3, 2.0**-23)
_PRECISIONS = {
    "fp32": _SINGLE,
    "fp16": Precision(1e-2, 2e-2, 2.0**-10, is_narrow=True),
    "bf16": Precision(5e-2, 1e-1, 2.0**-7, is_narrow=True),
    "int8": Precision(0.15, 0.3, _SINGLE.epsilon, is_narrow=True, is_quantized=True),
    "fp8": Precision(0.15, 0.3, _SINGLE.epsilon, is_narrow=True, is_quantized=True),
    "int4": Precision(0.3, 0.6, _SINGLE.epsilon, is_narrow=True, is_quantized=True),
}
_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8": "fp8"}
_NAME = re.compile("|".join([*_PRECISIONS, *_SPELLINGS]))
_QUANTIZED_KIND = re.compile(r"quantiz|integer|qlinear|nbits", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Tolerance:
    limit: float
    atol: float
    is_averaged: bool
    """Whether the root mean square of the errors counts, rather than the largest."""
    is_narrow: bool


@dataclass(frozen=True, slots=True)
class Limits:
    """The caller's choices. None leaves a limit to the precision."""

    local: float | None
    accumulated: float | None
    atol: float

    def __post_init__(self) -> None:
        for given in (self.local, self.accumulated, self.atol):
            if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
                raise UsageError(f"a tolerance is a finite number from 0 up, not {given!r}")

    def of_op(self, precision: Precision, is_integral: bool) -> Tolerance:
        limit = _limit(self.local, precision.local, precision, is_integral)
        return Tolerance(limit, self.atol, precision.is_quantized, precision.is_narrow)

    def of_run(self, precision: Precision, is_integral: bool) -> Tolerance:
        limit = _limit(self.accumulated, max(precision.accumulated, self.local or 0), precision, is_integral)
        return Tolerance(limit, self.atol, precision.is_narrow, precision.is_narrow)


def _limit(chosen: float | None, default: float, precision: Precision, is_integral: bool) -> float:
    if is_integral and not precision.is_narrow:
        return 0.0
    return default if chosen is None else chosen


def precision_of(execution: Execution) -> Precision:
    """From the op's tensors, and from its record, since a 16-bit or quantised op may have only float32 around it."""
    op = execution.operation
    is_quantizing = bool(_QUANTIZED_KIND.search(op.kind))
    dtypes = {tensor.array.dtype.name for tensor in (*execution.operands, *execution.results)}
    found = [_named(name) for name in dtypes if "float" in name or is_quantizing]
    if not found:
        return EXACT
    noted = _named(str(op.metadata("precision") or ""))
    if "nbits" in op.kind.lower() and not noted.is_quantized:
        noted = _PRECISIONS["int4"]
    return max(noted, *found, _PRECISIONS["int8"] if is_quantizing else EXACT)


def _named(text: str) -> Precision:
    found = _NAME.search(text)
    return _PRECISIONS[_SPELLINGS.get(found[0], found[0])] if found else EXACT
