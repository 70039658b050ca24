"""Reductions. ONNX leaves NaN, empty axes and the accumulator's width open, so each is pinned to torch's behaviour."""

import math

import torch

from tracemark.backends.onnx.extremes import may_hold_nan
from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Dim, Op, TensorType, dims
from tracemark.ir.ancestry import costs_at_least, is_never_empty
from tracemark.ir.matching import before_rearranging, producer
from tracemark.ir.ops.reductions import reduced_type
from tracemark.ir.types import is_half, is_integer, with_axis_replaced
from tracemark.passes.target import Quirk

_LONGEST_SERIAL_SUM = 2**10
"""ONNX Runtime adds one term after another, which drifts by 1% over a million of them and by 1e-5 over this many."""
_LONGEST_ROW_SUM = 2**14
"""Terms that lie side by side in memory go into several running totals, so more of them fit in the same error."""
_DWARFS_WIDENING = 256
"""Beside this many multiplications for each term, adding the terms in float64 takes no time worth a branch."""

_SMALL_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)


def _term_count(x: TensorType, axes: tuple[int, ...]) -> Dim:
    return dims.product(x.shape[axis] for axis in axes)


def _most_terms(op_type: str, x: TensorType, axes: tuple[int, ...]) -> int:
    """Return how many terms the kernel adds up about as accurately as torch does."""
    is_row = all(axis in axes or x.shape[axis] == 1 for axis in range(min(axes), x.rank))
    return _LONGEST_ROW_SUM if (is_row and op_type != "CumSum") or is_half(x.dtype) else _LONGEST_SERIAL_SUM


def _may_drift(w: NodeWriter, op_type: str, x: TensorType, axes: tuple[int, ...]) -> bool:
    is_serial = Quirk.SERIAL_SUMS in w.quirks and x.dtype in (torch.float16, torch.float32)
    return is_serial and not dims.at_most(_term_count(x, axes), _most_terms(op_type, x, axes))


def _add_up(w: NodeWriter, op_type: str, op: Op, x: str, axes: tuple[int, ...]) -> str:
    """Write the op's sum or mean. Terms that were costly to make are widened without asking how many they are."""
    (terms,) = op.operands
    if _may_drift(w, op_type, terms.type, axes) and costs_at_least(terms, _DWARFS_WIDENING):
        return w.cast(w.node(op_type, w.cast(x, torch.float64), w.ints(axes)), terms.dtype)
    return _accumulate(w, op_type, x, terms.type, axes)


def _accumulate(w: NodeWriter, op_type: str, x: str, type: TensorType, axes: tuple[int, ...]) -> str:
    """Write a ReduceSum, ReduceMean or CumSum that does not drift, however many terms the sizes' ranges allow."""

    def add_up(inner: NodeWriter, terms: str, along: tuple[int, ...] = axes) -> str:
        return inner.node(op_type, terms, inner.scalar(along[0]) if op_type == "CumSum" else inner.ints(along))

    def widely(inner: NodeWriter) -> str:
        terms, along, last = x, axes, max(axes)
        if len(axes) > 1 and type.dtype == torch.float32:
            # Each row of an image is short, and summing those first leaves little to widen.
            terms, along = _accumulate(inner, op_type, x, type, (last,)), tuple(one for one in axes if one != last)
        return inner.cast(add_up(inner, inner.cast(terms, torch.float64), along), type.dtype)

    count, most = _term_count(type, axes), _most_terms(op_type, type, axes)
    if not _may_drift(w, op_type, type, axes):
        return add_up(w, x)
    if dims.at_most(most + 1, count):
        return widely(w)
    is_long = w.shared("Greater", w.scalar(count), w.scalar(most))
    result = type if op_type == "CumSum" else reduced_type(type, axes=axes)
    return w.either(is_long, result, widely, lambda inner: add_up(inner, x))


def _exact_integer_sum(w: NodeWriter, op: Op, x: str, axes: tuple[int, ...]) -> str:
    """Sum integers with CumSum, since ONNX Runtime's ReduceSum rounds them to float64 and saturates."""
    shape = op.operands[0].shape
    for axis in axes:
        if not dims.at_most(1, shape[axis]):
            x = w.node("Pad", x, w.ints(with_axis_replaced((0,) * 2 * len(shape), axis, 1)))
        totals = w.node("CumSum", x, w.scalar(axis))
        x = w.node("Gather", totals, w.ints([-1]), axis=axis)
    return x


@emits("reduce_sum")
def reduce_sum(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    widening = producer(before_rearranging(op.operands[0]), "cast")
    if is_integer(op.result.dtype) and not (widening and widening.operands[0].dtype in _SMALL_INTEGERS):
        return _exact_integer_sum(w, op, x, axes)
    return _add_up(w, "ReduceSum", op, x, axes)


@emits("reduce_mean")
def reduce_mean(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    terms = _term_count(op.operands[0].type, axes)
    mean = _add_up(w, "ReduceMean", op, x, axes)
    if all(is_never_empty(op.operands[0], axis) for axis in axes):
        return mean
    return w.node("Where", w.node("Equal", w.scalar(terms), w.scalar(0)), w.scalar(math.nan, op.result.dtype), mean)


@emits("reduce_prod")
def reduce_prod(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    return w.node("ReduceProd", x, w.ints(axes))


@emits("nan_marks")
def nan_marks(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    """Emit 0 times a sum, which is NaN where a term is not finite. A sum is the quickest pass over a tensor."""
    zero = w.scalar(0.0, op.operands[0].dtype)
    is_narrow = is_half(op.operands[0].dtype)  # The sum may drift, but in 16 bits it must not overflow.
    totals = w.node("Mul", x, zero) if is_narrow else x
    # Only a sum by row is shared among threads.
    for along in filter(None, (axes[-1:], axes[:-1])):
        totals = w.node("ReduceSum", totals, w.ints(along))
    return totals if is_narrow else w.node("Mul", totals, zero)


def _has_nan(w: NodeWriter, x: str, axes: tuple[int, ...]) -> str:
    """Find NaN in one pass: magnitudes cannot cancel, so their sum is NaN only if one of them is."""
    return w.node("IsNaN", w.node("ReduceL1", x, w.ints(axes)))


@emits("reduce_max", "reduce_min")
def extreme(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    found = w.node("ReduceMax" if op.kind == "reduce_max" else "ReduceMin", x, w.ints(axes))
    if not may_hold_nan(op.operands[0]):
        return found
    return w.node("Where", _has_nan(w, x, axes), w.scalar(math.nan, op.result.dtype), found)


@emits("argmax", "argmin")
def extreme_position(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    found = w.node("ArgMax" if op.kind == "argmax" else "ArgMin", x, axis=axis)
    if not may_hold_nan(op.operands[0]):
        return found
    first_nan = w.node("ArgMax", w.cast(w.node("IsNaN", x), op.operands[0].dtype), axis=axis)
    return w.node("Where", _has_nan(w, x, (axis,)), first_nan, found)


@emits("softmax", "log_softmax")
def softmax(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return w.node("Softmax" if op.kind == "softmax" else "LogSoftmax", x, axis=axis)


@emits("cumsum")
def cumsum(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return _accumulate(w, "CumSum", x, op.result.type, (axis,))


@emits("cumprod")
def cumprod(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return w.node("CumProd", x, w.scalar(axis))


@emits("top_k")
def top_k(w: NodeWriter, op: Op, x: str, *, axis: int, k: Dim, largest: bool) -> list[str]:
    if k == 0:  # which ONNX's checker rejects
        nothing = w.node("Slice", x, w.ints([0]), w.ints([0]), w.ints([axis]))
        return [nothing, w.cast(nothing, torch.int64)]
    rows = op.operands[0].type.with_axis(axis, 1).numel
    if Quirk.FATAL_EMPTY_INPUTS not in w.quirks or dims.at_most(1, rows):
        return w.nodes("TopK", x, w.ints([k]), outputs=2, axis=axis, largest=int(largest))
    # Before 1.31, ONNX Runtime kills the process if it is to pick anything from no rows.
    found = w.nodes("TopK", x, w.ints([k * dims.minimum(rows, 1)]), outputs=2, axis=axis, largest=int(largest))
    return [w.node("Reshape", one, w.ints(op.results[0].shape), allowzero=1) for one in found]
