"""Works out bounds on the elements of an integer tensor from the ops that made it."""

from collections.abc import Callable
from functools import cache, reduce
from typing import TypeAlias

import torch

from tracemark.ir import dims
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Op, Value
from tracemark.ir.matching import REARRANGING, producer
from tracemark.ir.types import is_integer

Bounds: TypeAlias = tuple[Dim, Dim]
"""A lower and an upper bound, both inclusive."""

_DEEPEST_PROOF = 12
_INT64 = torch.iinfo(torch.int64)
_PICKING = (*REARRANGING, "flip", "gather", "gather_elements", "gather_nd", "cast", "check_indices")
"""The kinds of op whose result holds only elements of the first operand."""


def integer_bounds(value: Value) -> Bounds:
    """Return bounds on an integer or bool tensor's elements: the limits of its dtype, if nothing better is known."""

    @cache
    def within(value: Value, depth: int) -> Bounds:
        found = _from_op(value, value.op, lambda operand: within(operand, depth - 1)) if value.op and depth else None
        # Arithmetic that may leave the dtype's range wraps around.
        return found if found and _fits(found, value.dtype) else _limits(value.dtype)

    return within(value, _DEEPEST_PROOF)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _fits(bounds: Bounds, dtype: torch.dtype) -> bool:
    """Return whether the dtype holds the bounds. No size is too large for int64, though a huge multiple may be."""
    least, most = _limits(dtype)
    if dtype != torch.int64:
        return dims.at_most(least, bounds[0]) and dims.at_most(bounds[1], most)
    return all(least <= one <= most if isinstance(one, int) else _is_moderate(one) for one in bounds)


def _is_moderate(size: Dim) -> bool:
    return all(abs(factor) < 2**31 for _, factor in dims.terms_of(size))


def _from_op(value: Value, op: Op, of: Callable[[Value], Bounds]) -> Bounds | None:
    match op.kind:
        case "constant" if op["value"].numel and (value.dtype.is_signed or value.dtype == torch.uint8):
            return int(op["value"].tensor().min()), int(op["value"].tensor().max())
        case "size":
            return op["value"], op["value"]
        case "range":
            ends = op["start"], op["start"] + (op["length"] - 1) * op["step"]
            return ends if op["step"] > 0 else ends[::-1]
        case "argmax" | "argmin" | "top_k" if op.kind != "top_k" or value is op.results[1]:
            return 0, op.operands[0].shape[op["axis"]] - 1
        case "nonzero":
            return 0, reduce(dims.maximum, op.operands[0].shape) - 1
        case "where" if (test := producer(op.operands[0], "less")) and {*test.operands} == {*op.operands[1:]}:
            return _combined("minimum" if test.operands[0] is op.operands[1] else "maximum", *map(of, op.operands[1:]))
        case "where":
            return _union(*map(of, op.operands[1:]))
    if not op.operands or not all(is_integer(one.dtype) or one.dtype == torch.bool for one in op.operands):
        return None
    if op.kind in _PICKING or op.kind == "top_k":
        return of(op.operands[0])
    if op.kind == "concat":
        return _union(*map(of, op.operands))
    if op.kind in ("cumsum", "reduce_sum"):
        (low, high), terms = of(op.operands[0]), op.operands[0].type.numel
        return (0, high * terms) if dims.at_most(0, low) else None
    return _combined(op.kind, *map(of, op.operands)) if op.definition.elementwise and len(op.operands) == 2 else None


def _union(*parts: Bounds) -> Bounds:
    lows, highs = zip(*parts, strict=True)
    return reduce(_smaller, lows), reduce(_larger, highs)


def _smaller(a: Dim, b: Dim) -> Dim:
    return _INT64.min if _INT64.min in (a, b) else dims.minimum(a, b)


def _larger(a: Dim, b: Dim) -> Dim:
    return _INT64.max if _INT64.max in (a, b) else dims.maximum(a, b)


def _combined(kind: str, a: Bounds, b: Bounds) -> Bounds | None:
    match kind:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "minimum":
            return _smaller(a[0], b[0]), _smaller(a[1], b[1])
        case "maximum":
            return _larger(a[0], b[0]), _larger(a[1], b[1])
        case "mul" if dims.at_most(0, a[0]) and dims.at_most(0, b[0]):
            return a[0] * b[0], a[1] * b[1]
        case "div" if dims.at_most(0, a[0]) and dims.at_most(1, b[0]):
            return 0, a[1] // b[0]
        case "remainder" if dims.at_most(0, b[0]):
            return 0, b[1] - 1
    return None
