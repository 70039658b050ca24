"""Says what a NaN or an infinity is, and why it arose where it did."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from tracemark.debugging.attribution import main_origin, plain_kind, working_kind
from tracemark.debugging.probing.subject import Execution, Role, Tensor
from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.records import OperationRecord
from tracemark.support.arrays import Array

_NORMS = re.compile(r"(skip)?(simplified)?(layer|rms)norm(alization)?")
_EXACT_INFINITIES = re.compile(r"log|atanh|if|cond|loop|whileloop|scan|constant(ofshape)?|reduce(max|min)")
_POLE_OPERAND = {"div": 1, "reciprocal": 0, "pow": 0}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Cause(StrEnum):
    """The reason for a NaN or an infinity that `check_finite` reports."""

    INPUT = "input"
    """The value was in an input."""
    STATE = "state"
    """The value was in a state, such as a cache."""
    WEIGHT = "weight"
    """The value is stored in a weight."""
    CONSTANT = "constant"
    """The value is a single constant, such as the fill of a mask."""
    OVERFLOW = "overflow"
    """The exact result is finite, but too large for its dtype."""
    POLE = "pole"
    """The exact result is infinite, as those of `log(0)` and `1 / 0` are."""
    UNDEFINED = "undefined"
    """There is no result, as for `sqrt(-1)`, `0 / 0` or the softmax of a row of `-inf`."""


@dataclass(frozen=True, slots=True)
class NonFinite:
    """The NaNs or infinities of one tensor. `operation` made them, or is the first to read them if no op did."""

    cause: Cause
    part: str
    operation: OperationRecord
    tensor: str
    shape: tuple[int, ...]
    count: int
    index: tuple[int, ...]
    value: float
    """The element at `index`, the first of them. It is finite when the overflow stayed inside the op."""
    operands: tuple[str, ...]
    """The type and range of each of the op's operands, as text."""
    origin: Origin | None
    """Of the expressions that were fused into the op, the one most likely to have done it."""


def describe(execution: Execution, tensor: Tensor, where: Array) -> NonFinite:
    """Describe the elements of a tensor that the mask `where` picks, and find their cause."""
    op, shape = execution.operation, tensor.array.shape
    index = tuple(map(int, np.unravel_index(np.argmax(where), shape)))
    value, cause = float(tensor.array[index]), _cause(execution, tensor, index)
    ranges = tuple(map(_range_of, _shown_operands(execution))) if tensor.role is Role.RESULT else ()
    suspects = _suspects(execution, cause, value)
    named = (origin for origin in op.origins if plain_kind(origin.torch_op) in suspects)
    origin, count = next(named, main_origin(op, tensor.name)), int(np.count_nonzero(where))
    return NonFinite(cause, execution.part, op, tensor.name, shape, count, index, value, ranges, origin)


def masked_row_fill(execution: Execution) -> Tensor | None:
    """Return the NaN that a fused attention puts in its mask, for the rows where a softmax would have made one."""
    op = execution.operation
    if op.kind != "Where" or not any(plain_kind(origin.torch_op) == "softmax" for origin in op.origins):
        return None
    _, fill, mask = execution.operands
    is_fill = fill.role is Role.WEIGHT and mask.array.ndim and not fill.array.ndim and np.isnan(fill.array)
    return fill if is_fill else None


def overflowed_inside(execution: Execution, result: Tensor) -> Array:
    """Return a mask of what a fused norm divided by an infinite sum of squares, which leaves only its bias."""
    kind, arrays = plain_kind(execution.operation.kind), [operand.array for operand in execution.operands]
    if not _NORMS.fullmatch(kind) or len(arrays) < 2:
        return np.zeros((), bool)
    x, scale, *bias = (arrays[0] + arrays[1], *arrays[2:]) if kind.startswith("skip") else arrays
    if result.array.shape != x.shape:
        return np.zeros((), bool)
    axes = tuple(range(-scale.ndim, 0))
    is_huge = np.square(x, dtype=np.float64).sum(axes, keepdims=True) > _FLOAT32_MAX
    is_erased = (result.array == (bias[0] if bias else 0)).all(axes, keepdims=True)
    return np.broadcast_to(is_huge & is_erased, x.shape)


def _cause(execution: Execution, tensor: Tensor, index: tuple[int, ...]) -> Cause:
    if tensor.role is not Role.RESULT:
        return Cause.CONSTANT if tensor.role is Role.WEIGHT and tensor.array.size == 1 else Cause(tensor.role)
    if np.isnan(tensor.array[index]):
        return Cause.UNDEFINED
    kind = plain_kind(working_kind(execution.operation))
    if kind in _POLE_OPERAND:
        divisor = np.broadcast_to(execution.operands[_POLE_OPERAND[kind]].array, tensor.array.shape)
        return Cause.POLE if divisor[index] == 0 else Cause.OVERFLOW
    return Cause.POLE if _EXACT_INFINITIES.fullmatch(kind) else Cause.OVERFLOW


def _suspects(execution: Execution, cause: Cause, value: float) -> tuple[str, ...]:
    """Return the torch ops that are likelier to be at fault than the op's main origin."""
    if masked_row_fill(execution):
        return ("softmax",)
    # A norm's kernel absorbs an infinite square, so an infinity that comes out of it has another cause.
    is_past_squares = _NORMS.fullmatch(plain_kind(execution.operation.kind)) and not math.isfinite(value)
    return ("pow", "square") if cause is Cause.OVERFLOW and not is_past_squares else ()


def _shown_operands(execution: Execution) -> list[Array]:
    # The `If` around a kernel also reads its condition, and the sizes and the fill of an empty result.
    op, arrays = execution.operation, [operand.array for operand in execution.operands]
    return arrays if working_kind(op) == op.kind else [array for array in arrays if array.ndim > 1]


def _range_of(array: Array) -> str:
    kind = f"{array.dtype}{list(array.shape)}"
    if not array.size:
        return kind
    wide = array if array.dtype.kind in "fiu" else array.astype(np.float32)
    if array.size == 1:
        return f"{kind} {wide.item():.4g}"
    return f"{kind} from {wide.min():.4g} to {wide.max():.4g}"
