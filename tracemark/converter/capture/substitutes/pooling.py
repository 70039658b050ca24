"""Pooling whose kernel, stride, padding or output size is dynamic. torch takes only plain ints for those.

Each axis is pooled in turn. A window that is the whole axis is a reduction, and any others are gathered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tracemark.converter.capture.substitutes.dynamic_numbers import Size, aligned, is_dynamic, opaque, per_axis, take
from tracemark.converter.capture.substitutes.table import substitutes
from tracemark.converter.fx.torch_private import check, statically_known_true


@dataclass(frozen=True, slots=True)
class _Windows:
    """The windows along one axis, as `[windows, width]`."""

    count: Size
    positions: Tensor
    """Where each tap reads. One that is outside the input repeats its window's first position."""
    inside: Tensor
    padded_lengths: Tensor
    """Each window's length, with the padding in it."""


def _windows(count: Size, starts: Tensor, stops: Tensor, size: Size, width: Size, step: Size = 1) -> _Windows:
    positions = starts[:, None] + torch.arange(opaque(width), device=starts.device) * step
    inside = (positions >= 0) & (positions < stops.clamp(max=size)[:, None])
    first = torch.maximum(starts, starts % step).clamp(max=size - 1)
    return _Windows(count, torch.where(inside, positions, first[:, None]), inside, stops - starts)


def _sliding(
    x: Tensor, count: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[_Windows | None]:
    """Return the windows of each of the last axes, or None for an axis that is one window."""

    def along(size: Size, width: Size, stride: Size, padding: Size, dilation: Size) -> _Windows | None:
        check(size >= 1)
        if all(map(statically_known_true, (width == size, padding == 0, dilation == 1))):
            return None
        extent = dilation * (width - 1) + 1
        check(width >= 1)
        check(stride >= 1)
        check(2 * padding <= extent)
        last = size + 2 * padding - extent
        if ceil_mode:
            # The last window may overhang, unless it would start in the padding.
            last = torch.sym_min(last + stride - 1, size + padding - 1)
        check(last >= 0)
        count = last // stride + 1
        starts = torch.arange(opaque(count), device=x.device) * stride - padding
        return _windows(count, starts, (starts + extent).clamp(max=size + padding), size, width, dilation)

    has_stride = stride is not None and not (isinstance(stride, Sequence) and not stride)
    settings = (per_axis(one, count) for one in (kernel, stride if has_stride else kernel, padding, dilation))
    return list(map(along, x.shape[-count:], *settings))


def _adaptive(x: Tensor, count: int, output_size: Any) -> list[_Windows | None]:
    def along(size: Size, parts: Size | None) -> _Windows | None:
        parts = size if parts is None else parts
        check(size >= 1)
        if statically_known_true(parts == 1):
            return None
        check(parts >= 1)
        scaled = torch.arange(opaque(parts), device=x.device) * size
        width = 1 if statically_known_true(parts == size) else (size + parts - 1) // parts + 1
        return _windows(parts, scaled // parts, (scaled + size + parts - 1) // parts, size, width)

    return list(map(along, x.shape[-count:], per_axis(output_size, count)))


def _with_known_sizes(pooled: Tensor, axes: Sequence[_Windows | None]) -> Tensor:
    """Give a result the sizes that follow from the input's, in place of its `opaque` ones."""
    for axis, windows in enumerate(axes, pooled.ndim - len(axes)):
        if windows and is_dynamic(windows.count):
            pooled = pooled.index_select(axis, torch.arange(windows.count, device=pooled.device))
    return pooled


def _average(x: Tensor, axes: Sequence[_Windows | None], count_padding: bool, divisor: Size | None) -> Tensor:
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    if whole := [axis for axis, windows in enumerate(axes, x.ndim - len(axes)) if windows is None]:
        result = result.mean(whole, keepdim=True) if divisor is None else result.sum(whole, keepdim=True)
    for axis, windows in enumerate(axes, x.ndim - len(axes)):
        if windows:
            result = torch.where(aligned(windows.inside, x, axis), take(result, axis, windows.positions), 0)
            result = result.sum(axis + 1)
            if divisor is None:
                result = result / aligned(windows.padded_lengths if count_padding else windows.inside.sum(1), x, axis)
    return _with_known_sizes((result if divisor is None else result / divisor).to(x.dtype), axes)


def _taps(x: Tensor, axis: int, windows: _Windows | None) -> Tensor:
    return take(x, axis, windows.positions) if windows else x.unsqueeze(axis)


def _maximum(x: Tensor, axes: Sequence[_Windows | None], return_indices: bool) -> Any:
    first_axis, peaks = x.ndim - len(axes), x
    if not return_indices:
        for axis, windows in enumerate(axes, first_axis):
            peaks = _taps(peaks, axis, windows).amax(axis + 1)
        return _with_known_sizes(peaks, axes)
    plane = x.shape[first_axis:]
    indices = torch.arange(math.prod(plane), device=x.device).view(plane).expand(x.shape)
    # Going from the last axis to the first breaks ties in row-major order. Of several NaNs, eager takes the last.
    for axis, windows in reversed(list(enumerate(axes, first_axis))):
        values, places = _taps(peaks, axis, windows), _taps(indices, axis, windows)
        peaks, winners = values.max(axis + 1)
        last_nan = torch.where(values.isnan(), places, -1).amax(axis + 1)
        first_peak = places.gather(axis + 1, winners.unsqueeze(axis + 1)).squeeze(axis + 1)
        indices = torch.where(last_nan < 0, first_peak, last_nan)
    return _with_known_sizes(peaks, axes), _with_known_sizes(indices, axes)


def _avg_pool(
    count: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Size | None = None,
) -> Any:
    if not is_dynamic(kernel_size, stride, padding, divisor_override) or not input.is_floating_point():
        return NotImplemented
    axes = _sliding(input, count, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, axes, count_include_pad, divisor_override)


def _max_pool(
    count: int,
    with_indices: bool,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    with_indices |= return_indices
    if is_dynamic(kernel_size, stride, padding, dilation):
        return _maximum(input, _sliding(input, count, kernel_size, stride, padding, dilation, ceil_mode), with_indices)
    if count > 1 or with_indices or input.ndim < 2 or not is_dynamic(input.shape):
        return NotImplemented
    # Where no gradient is needed, torch's own `max_pool1d` reads the sizes as plain ints, and so fixes them.
    flat = ((1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation))
    kernel_size, stride, padding, dilation = ((neutral, *per_axis(setting, 1)) for neutral, setting in flat)
    return functional.max_pool2d(input.unsqueeze(-2), kernel_size, stride, padding, dilation, ceil_mode).squeeze(-2)


def _lp_pool(
    count: int, input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Any:
    if not is_dynamic(kernel_size, stride) or math.isinf(norm_type):
        return NotImplemented
    means = _avg_pool(count, input.pow(norm_type), kernel_size, stride, 0, ceil_mode)
    return (means * math.prod(per_axis(kernel_size, count))).pow(1 / norm_type)


def _adaptive_max_pool(
    count: int, with_indices: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * count
    if not is_dynamic([size if one is None else one for size, one in zip(input.shape[-count:], wanted, strict=False)]):
        return NotImplemented
    return _maximum(input, _adaptive(input, count, output_size), with_indices or return_indices)


@substitutes(functional.adaptive_avg_pool1d)
def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Any:
    if not is_dynamic(output_size):
        return NotImplemented
    (length,) = per_axis(output_size, 1)
    check(length >= 0)
    return functional.adaptive_avg_pool2d(input.unsqueeze(-2), (1, length)).squeeze(-2)


for _count in (1, 2, 3):
    _max, _adaptive_max = f"max_pool{_count}d", f"adaptive_max_pool{_count}d"
    substitutes(getattr(functional, f"avg_pool{_count}d"))(partial(_avg_pool, _count))
    substitutes(getattr(functional, f"lp_pool{_count}d"))(partial(_lp_pool, _count))
    substitutes(getattr(functional, _max), getattr(torch, _max))(partial(_max_pool, _count, False))
    substitutes(getattr(functional, f"{_max}_with_indices"))(partial(_max_pool, _count, True))
    substitutes(getattr(functional, _adaptive_max))(partial(_adaptive_max_pool, _count, False))
    substitutes(getattr(functional, f"{_adaptive_max}_with_indices"))(partial(_adaptive_max_pool, _count, True))
