"""Reductions. ONNX leaves NaN, empty axes and the accumulator's width open, so each is pinned to torch's behaviour."""

import math

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Dim, Op, Value, dims
from tracemark.ir.matching import producer, uniform
from tracemark.ir.types import is_integer, replaced
from tracemark.passes.target import Quirk

_LONGEST_FLOAT32_SUM = 2**14
"""ONNX Runtime adds one term after another, which drifts by 1% over a million of them. torch adds in a tree."""

_MOVES = ("reshape", "expand", "transpose", "slice")
_SMALL_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)


def _source(x: Value) -> Value:
    """The value that `x` has its elements from."""
    while moved := producer(x, *_MOVES):
        x = moved.operands[0]
    return x


def _may_hold_nan(x: Value, depth: int = 4) -> bool:
    """Looks back far enough to clear a mask that was made from bools and numbers."""
    x = _source(x)
    if not x.dtype.is_floating_point:
        return False
    if isinstance(number := uniform(x), float):
        return math.isnan(number)
    passing = producer(x, "cast", "where")
    return not (passing and depth) or any(_may_hold_nan(one, depth - 1) for one in passing.operands)


def _term_count(op: Op, axes: tuple[int, ...]) -> Dim:
    return dims.product(op.operands[0].shape[axis] for axis in axes)


def _accumulate(w: NodeWriter, op: Op, op_type: str, x: str, where: str, terms: Dim) -> str:
    drifts = Quirk.SERIAL_SUMS in w.quirks and op.result.dtype == torch.float32
    if drifts and (dims.example(terms) or 0) > _LONGEST_FLOAT32_SUM:
        return w.cast(w.node(op_type, w.cast(x, torch.float64), where), torch.float32)
    return w.node(op_type, x, where)


def _exact_integer_sum(w: NodeWriter, op: Op, x: str, axes: tuple[int, ...]) -> str:
    """ONNX Runtime's ReduceSum rounds integers to float64 and saturates. Its CumSum does neither."""
    shape = op.operands[0].shape
    for axis in axes:
        if not dims.at_most(1, shape[axis]):
            x = w.node("Pad", x, w.ints(replaced((0,) * 2 * len(shape), axis, 1)))
        totals = w.node("CumSum", x, w.scalar(axis))
        x = w.node("Gather", totals, w.ints([-1]), axis=axis)
    return x


@emits("reduce_sum")
def reduce_sum(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    widening = producer(_source(op.operands[0]), "cast")
    if is_integer(op.result.dtype) and not (widening and widening.operands[0].dtype in _SMALL_INTEGERS):
        return _exact_integer_sum(w, op, x, axes)
    return _accumulate(w, op, "ReduceSum", x, w.ints(axes), _term_count(op, axes))


@emits("reduce_mean")
def reduce_mean(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    terms = _term_count(op, axes)
    mean = _accumulate(w, op, "ReduceMean", x, w.ints(axes), terms)
    if dims.at_most(1, terms):
        return mean
    return w.node("Where", w.node("Equal", w.scalar(terms), w.scalar(0)), w.scalar(math.nan, op.result.dtype), mean)


@emits("reduce_prod")
def reduce_prod(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    return w.node("ReduceProd", x, w.ints(axes))


def _has_nan(w: NodeWriter, x: str, axes: tuple[int, ...]) -> str:
    """In one pass: magnitudes cannot cancel, so their sum is NaN only if one of them is."""
    return w.node("IsNaN", w.node("ReduceL1", x, w.ints(axes)))


@emits("reduce_max", "reduce_min")
def extreme(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    found = w.node("ReduceMax" if op.kind == "reduce_max" else "ReduceMin", x, w.ints(axes))
    if not _may_hold_nan(op.operands[0]):
        return found
    return w.node("Where", _has_nan(w, x, axes), w.scalar(math.nan, op.result.dtype), found)


@emits("argmax", "argmin")
def extreme_position(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    found = w.node("ArgMax" if op.kind == "argmax" else "ArgMin", x, axis=axis)
    if not _may_hold_nan(op.operands[0]):
        return found
    first_nan = w.node("ArgMax", w.cast(w.node("IsNaN", x), op.operands[0].dtype), axis=axis)
    return w.node("Where", _has_nan(w, x, (axis,)), first_nan, found)


@emits("softmax", "log_softmax")
def softmax(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return w.node("Softmax" if op.kind == "softmax" else "LogSoftmax", x, axis=axis)


@emits("cumsum")
def cumsum(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return _accumulate(w, op, "CumSum", x, w.scalar(axis), op.result.shape[axis])


@emits("cumprod")
def cumprod(w: NodeWriter, op: Op, x: str, *, axis: int) -> str:
    return w.node("CumProd", x, w.scalar(axis))


@emits("top_k")
def top_k(w: NodeWriter, op: Op, x: str, *, axis: int, k: Dim, largest: bool) -> list[str]:
    """ONNX does not say where NaN sorts. ONNX Runtime makes it the largest value, as torch does."""
    if k == 0:  # which ONNX's checker rejects
        nothing = w.node("Slice", x, w.ints([0]), w.ints([0]), w.ints([axis]))
        return [nothing, w.cast(nothing, torch.int64)]
    return w.nodes("TopK", x, w.ints([k]), outputs=2, axis=axis, largest=int(largest))
