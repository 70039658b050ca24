"""Corrects the shapes and dtypes that torch works out on fake tensors before its release 2.13."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import floordiv
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tracemark.converter.fx.schemas import aten, bind
from tracemark.converter.fx.torch_private import OpOverload, check, meta_registrations, references

_IS_OLDER = torch.__version__ < "2.13"


def _unique(op: OpOverload, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """torch gives the positions and the counts the dtype of the values."""
    values, *others = op(*args, **kwargs)
    return values, *(one.new_empty(one.shape, dtype=torch.int64) for one in others)


def _bincount(op: OpOverload, x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    """torch gives the sums the dtype of the positions."""
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return x.new_empty(op(x, weights, minlength).shape, dtype=dtype)


def _copy(op: OpOverload, x: Tensor, source: Any, non_blocking: bool = False) -> Any:
    """torch asks whether sizes are equal, where it need only require them to fit."""
    if isinstance(source, Tensor) and source.layout == torch.strided and source.ndim <= x.ndim:
        references.expand(source, x.shape)
        source = source.new_empty(x.shape)
    return op(x, source, non_blocking)


def _quantile(op: OpOverload, x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, **options: Any) -> Any:
    """torch takes only fixed sizes, and reads the levels."""
    return x.new_empty((*(q.shape if isinstance(q, Tensor) else ()), *x.sum(dim, keepdim).shape))


def _istft(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """torch refuses a length for which eager pads the signal."""
    named = bind(op, args, kwargs)
    signal = op(**named | {"length": None})
    return signal if named["length"] is None else signal.new_empty((*signal.shape[:-1], named["length"]))


def _cross_entropy(op: OpOverload, x: Tensor, target: Tensor, weight: Any = None, *rest: Any, **options: Any) -> Any:
    """torch fixes every size if the targets are probabilities, whose shape is that of the scores."""
    if not target.is_floating_point() or x.ndim != target.ndim or x.ndim < 2:
        return op(x, target, weight, *rest, **options)
    for size, other in zip(x.shape, target.shape, strict=True):
        check(size == other)
    shape = [1, x.shape[1], *[1] * (x.ndim - 2)]
    loss = op(x.new_empty(shape), target.new_empty(shape), weight, *rest, **options)
    return loss.new_empty((x.shape[0], *x.shape[2:])) if loss.ndim else loss


_CORRECTIONS: dict[object, Any] = {
    **dict.fromkeys((aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default), _unique),
    **dict.fromkeys((aten.quantile.default, aten.quantile.scalar), _quantile),
    **dict.fromkeys((aten.nanquantile.default, aten.nanquantile.scalar), _quantile),
    aten.bincount.default: _bincount,
    aten.istft.default: _istft,
    aten.copy_.default: _copy,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten._convolution.default: lambda op, *args: aten.convolution.default(*args[:9]),
    aten._standard_gamma.default: lambda op, x, generator=None: torch.empty_like(x),
}


def corrected_call(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run an operator on fake tensors."""
    correction = _CORRECTIONS.get(op) if _IS_OLDER else None
    return correction(op, *args, **kwargs) if correction else op(*args, **kwargs)


@contextmanager
def pooling_any_size() -> Iterator[None]:
    """Keep torch from assuming that a pooled size leaves the same remainder as the example's, or asking its value."""

    def check_result(*arguments: Any) -> None:
        *_, height, width, _ = arguments
        check(height >= 1)
        check(width >= 1)
        check_arguments(*arguments[:-3], 1, 1, arguments[-1])

    if not _IS_OLDER:
        yield
        return
    check_arguments: Callable[..., None] = meta_registrations.pool2d_shape_check
    with mock.patch.multiple(meta_registrations, div_rtn=floordiv, pool2d_shape_check=check_result):
        yield
