"""Primitives that combine elements along axes. Reduced axes stay, with size 1."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from tracemark.ir.definition import OpDef, define, register
from tracemark.ir.types import TensorType, check, check_axis


def _infer_reduction(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    check(x.dtype != torch.bool and len(axes) > 0, "it takes numbers and at least one axis")
    for axis in axes:
        check_axis(x, axis)
    return x.with_shape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _infer_position(x: TensorType, *, axis: int) -> TensorType:
    return _infer_reduction(x, axes=(axis,)).with_dtype(torch.int64)


def _infer_along_axis(x: TensorType, *, axis: int) -> TensorType:
    _infer_reduction(x, axes=(axis,))
    return x


def _reduce(function: Callable[..., Tensor], x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return function(x, axes, keepdim=True).to(x.dtype)


def _product(x: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    return reduce(lambda partial_product, axis: partial_product.prod(axis, keepdim), axes, x)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "reduce_sum": torch.sum,
    "reduce_mean": torch.mean,
    "reduce_prod": _product,
    "reduce_max": torch.amax,
    "reduce_min": torch.amin,
}
for _kind, _function in _REDUCTIONS.items():
    register(OpDef(_kind, _infer_reduction, partial(_reduce, _function)))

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
