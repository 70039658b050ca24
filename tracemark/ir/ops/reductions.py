"""Ops that combine or order elements along axes. Reduced axes stay, with size 1.

As in torch, integers wrap, a NaN wins any contest for the extreme, and a tie goes to the earliest element.
"""

import math
from functools import partial, reduce

import torch
from torch import Tensor

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import OpDef, define, register
from tracemark.ir.dims import Dim
from tracemark.ir.doubling import combining, prefix_scan
from tracemark.ir.graph import Value
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import TensorType, check, check_axis, is_integer, with_axis_replaced


def reduced_type(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    check(x.dtype != torch.bool and len(axes) > 0, "it takes numbers and at least one axis")
    for axis in axes:
        check_axis(x, axis)
    return x.with_shape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _infer_float_reduction(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    check(not is_integer(x.dtype), "it takes floats")
    return reduced_type(x, axes=axes)


def _infer_position(x: TensorType, *, axis: int) -> TensorType:
    return reduced_type(x, axes=(axis,)).with_dtype(torch.int64)


def _infer_along_axis(x: TensorType, *, axis: int) -> TensorType:
    reduced_type(x, axes=(axis,))
    return x


def _product(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return reduce(lambda partial_product, axis: partial_product.prod(axis, keepdim=True), axes, x)


def _extreme(largest: bool, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Return the largest or smallest element. That of no elements is the far end of the dtype's range."""
    if x.numel():
        return x.amax(axes, keepdim=True) if largest else x.amin(axes, keepdim=True)
    low, high = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max) if is_integer(x.dtype) else (-math.inf, math.inf)
    return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], low if largest else high)


register(OpDef("reduce_sum", reduced_type, lambda x, *, axes: x.sum(axes, keepdim=True, dtype=x.dtype)))
register(OpDef("reduce_mean", _infer_float_reduction, lambda x, *, axes: x.mean(axes, keepdim=True)))
# NaN where there is a NaN or an infinity along the axes, and else zero. Adding it restores a NaN that a kernel lost.
register(OpDef("nan_marks", _infer_float_reduction, lambda x, *, axes: (x * 0).sum(axes, keepdim=True)))
register(OpDef("reduce_prod", _infer_float_reduction, _product))
register(OpDef("reduce_max", reduced_type, partial(_extreme, True)))
register(OpDef("reduce_min", reduced_type, partial(_extreme, False)))
register(OpDef("argmax", _infer_position, lambda x, *, axis: x.argmax(axis, keepdim=True)))
register(OpDef("argmin", _infer_position, lambda x, *, axis: x.argmin(axis, keepdim=True)))
register(OpDef("softmax", _infer_along_axis, lambda x, *, axis: x.softmax(axis)))
register(OpDef("log_softmax", _infer_along_axis, lambda x, *, axis: x.log_softmax(axis)))


@define("cumsum")
class CumSum:
    infer = staticmethod(_infer_along_axis)

    @staticmethod
    def evaluate(x: Tensor, *, axis: int) -> Tensor:
        return x.cumsum(axis, dtype=x.dtype)


@define("cumprod")
class CumProd:
    infer = staticmethod(_infer_along_axis)

    @staticmethod
    def decompose(b: Builder, x: Value, *, axis: int) -> Value:
        if is_integer(x.dtype):
            return prefix_scan(b, x, axis, combining("mul"))

        # Floats go in order: a run of large factors may overflow on its own, though a zero came before it.
        def multiply(inner: Builder, step: Value, product: Value) -> list[Value]:
            return [inner.mul(product, inner.gather(x, step, axis=axis))] * 2

        ones = b.full(with_axis_replaced(x.shape, axis), 1.0, x.dtype)
        body = b.region([INDEX_SCALAR, ones.type], multiply)
        _, products = b.scan(ones, regions=[body], length=x.shape[axis], rows=(ones.type,))
        return b.move_axis(products, 0, axis)


@define("top_k")
class TopK:
    """The first `k` values and positions of a stable sort, in which NaN is the largest value."""

    @staticmethod
    def infer(x: TensorType, *, axis: int, k: Dim, largest: bool) -> tuple[TensorType, TensorType]:
        check(not dims.at_most(_infer_along_axis(x, axis=axis).shape[axis] + 1, k), "the axis is shorter than k")
        values = x.with_axis(axis, k)
        return values, values.with_dtype(torch.int64)

    @staticmethod
    def evaluate(x: Tensor, *, axis: int, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        values, positions = x.sort(dim=axis, descending=largest, stable=True)
        return values.narrow(axis, 0, k), positions.narrow(axis, 0, k)
