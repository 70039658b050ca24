"""Gives the layout of a common operator's result at once, where that takes no assumption about any size.

torch finds it by taking the operator apart and reasoning about every stride, which is most of the time of a trace. A
rule returns None for any call that is not plainly valid, and leaves it to torch.
"""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tracemark.converter.capture.tracing.layouts import Layout, are_equal
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import free_unbacked_symbols

_Rule = Callable[..., Layout | None]


def _like_input(x: Tensor, *settings: Any, **options: Any) -> Layout | None:
    layout = Layout.of(x)
    return Layout(x.dtype, layout.device, layout.shape, layout.strides) if _is_plain(x) else None


def _dropout(x: Tensor, p: float, train: bool) -> Layout | None:
    return _like_input(x) if 0 <= p <= 1 else None


def _gelu(x: Tensor, approximate: str = "none") -> Layout | None:
    return _like_input(x) if approximate in ("none", "tanh") else None


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Layout | None:
    return _like_input(x) if -x.ndim <= dim < x.ndim and dtype in (None, x.dtype) else None


def _layer_norm(x: Tensor, shape: Sequence[Any], weight: Any = None, bias: Any = None, *rest: Any) -> Layout | None:
    fits = shape and _have_shape(x, shape, weight, bias) and _is_shape(x.shape[-len(shape) :], shape)
    return _like_input(x) if fits else None


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Layout | None:
    has_statistics = not training and mean is not None and variance is not None
    fits = x.ndim > 1 and _have_shape(x, x.shape[1:2], weight, bias, mean, variance)
    return _like_input(x) if has_statistics and fits else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layout | None:
    if not (x.ndim and weight.ndim == 2 and x.dtype.is_floating_point and x.layout == torch.strided):
        return None
    fits = _have_shape(x, (weight.shape[0], x.shape[-1]), weight) and _have_shape(x, weight.shape[:1], bias)
    return Layout.contiguous(x.dtype, Layout.of(x).device, (*x.shape[:-1], weight.shape[0])) if fits else None


def _attention(query: Tensor, key: Tensor, value: Tensor, *settings: Any, **options: Any) -> Layout | None:
    """Answer where a length depends on the data, since torch would then need to know it to choose a kernel."""
    tensors = query, key, value
    if not all(one.ndim == 4 and _is_shape(one.shape[:2], query.shape[:2]) for one in tensors):
        return None
    if not free_unbacked_symbols([one.shape[2] for one in tensors]) or len({one.dtype for one in tensors}) > 1:
        return None
    batch, heads, length, width = *query.shape[:3], value.shape[3]
    rows = Layout.contiguous(query.dtype, Layout.of(query).device, (batch, length, heads, width))
    return Layout(rows.dtype, rows.device, (batch, heads, length, width), itemgetter(0, 2, 1, 3)(rows.strides))


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Layout | None:
    if not (x.ndim == grid.ndim == 4 and x.dtype.is_floating_point and not free_unbacked_symbols(x.shape[2:])):
        return None
    points = grid.shape[1:3]
    fits = _have_shape(x, (x.shape[0], *points, 2), grid) and not any(are_equal(size, 0) for size in x.shape[2:])
    return Layout.contiguous(x.dtype, Layout.of(x).device, (*x.shape[:2], *points)) if fits else None


def _view(x: Tensor, shape: Sequence[Any]) -> Layout | None:
    layout, given = Layout.of(x), [size for size in shape if not are_equal(size, -1)]
    # Only a size that is spelled like one of the tensor's own is certain not to be negative.
    is_size = (size > 0 if isinstance(size, int) else any(are_equal(size, one) for one in x.shape) for size in given)
    if not (layout.is_contiguous and all(is_size) and len(given) >= len(shape) - 1):
        return None
    sizes = [_quotient(x.shape, given) if are_equal(size, -1) else size for size in shape]
    if not are_equal(math.prod(sizes), math.prod(x.shape)):
        return None
    viewed = Layout.contiguous(x.dtype, layout.device, sizes)
    return Layout(x.dtype, layout.device, viewed.shape, viewed.strides, layout.offset)


def _quotient(factors: Sequence[Any], divisors: Sequence[Any]) -> Any:
    """Divide one product by another. Common sizes are cancelled first, which sympy takes long to do."""
    rest, divisor = list(factors), 1
    for size in divisors:
        if (index := next((index for index, one in enumerate(rest) if are_equal(one, size)), None)) is None:
            divisor *= size
        else:
            del rest[index]
    return math.prod(rest) // divisor


def _is_plain(x: Tensor) -> bool:
    return x.dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16) and Layout.of(x).is_contiguous


def _is_shape(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(shape) == len(other) and all(map(are_equal, shape, other))


def _have_shape(x: Tensor, shape: Sequence[Any], *weights: Tensor | None) -> bool:
    """Return whether each weight that is given has a shape, and the dtype and device of `x`."""
    given = (one for one in weights if one is not None)
    return all(_is_shape(one.shape, shape) and (one.dtype, one.device) == (x.dtype, x.device) for one in given)


NEW_TENSORS: dict[object, _Rule] = {
    **dict.fromkeys((aten.relu.default, aten.silu.default, aten.tanh.default, aten.sigmoid.default), _like_input),
    aten.dropout.default: _dropout,
    aten.gelu.default: _gelu,
    aten.softmax.int: _softmax,
    aten.layer_norm.default: _layer_norm,
    aten.batch_norm.default: _batch_norm,
    aten.linear.default: _linear,
    aten.grid_sampler.default: _grid_sample,
    aten.scaled_dot_product_attention.default: _attention,
}
"""The rules of operators whose result has memory of its own."""

VIEWS: dict[object, _Rule] = dict.fromkeys((aten.view.default, aten.reshape.default), _view)
"""The rules of operators whose result shares the memory of their first argument."""
