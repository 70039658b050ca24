"""Interpolation by a dynamic scale factor, and sampling grids of a dynamic size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tracemark.converter.capture.substitutes.dynamic_numbers import Size, aligned, is_dynamic, per_axis, take
from tracemark.converter.capture.substitutes.table import substitutes
from tracemark.converter.capture.tracing.numbers import as_scalar, is_from_data
from tracemark.converter.fx.torch_private import check

_SMALL_IMAGE = 128
"""Eager enlarges an image with another kernel when the result's height and width add up to no more than this."""
_MODES = {3: ("linear",), 4: ("bilinear", "bicubic"), 5: ("trilinear",)}
"""The modes that mix neighbouring pixels, by the rank of the input that they take."""


@substitutes(functional.interpolate)
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    count = input.ndim - 2
    if size is not None and scale_factor is None and mode == "area" and count == 1 and is_dynamic(size):
        return functional.interpolate(input.unsqueeze(2), (1, *per_axis(size, 1)), mode=mode).squeeze(2)
    if size is not None or not is_dynamic(scale_factor):
        return NotImplemented
    factors = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * count
    is_recomputed = bool(recompute_scale_factor) or mode == "area"
    sizes = [_scaled(old, factor) for old, factor in zip(input.shape[2:], factors, strict=True)]
    if is_recomputed or align_corners:
        # Only the new sizes matter then.
        resized = interpolate(input, sizes, mode=mode)
        if resized is NotImplemented:
            return functional.interpolate(input, sizes, mode=mode, align_corners=align_corners, antialias=antialias)
        return resized
    wide = torch.promote_types(input.dtype, torch.float32)
    pitches = [(1 / as_scalar(factor, torch.float64)).to(wide) for factor in factors]
    if mode in ("nearest", "nearest-exact"):
        return _nearest(input, sizes, pitches, exact=mode == "nearest-exact")
    if mode not in _MODES.get(input.ndim, ()) or antialias or not input.is_floating_point():
        return NotImplemented
    result = input.to(wide)
    for axis, (new, pitch) in enumerate(zip(sizes, pitches, strict=True), 2):
        result = _resampled(result, axis, new, pitch, cubic=mode == "bicubic")
    return result.to(input.dtype)


def _scaled(size: Size, factor: Any) -> Size:
    if is_from_data(factor):
        factor = as_scalar(factor, torch.float64)
    scaled = (factor * size).long().item() if isinstance(factor, Tensor) else torch.sym_int(size * factor)
    check(scaled >= 1)
    return scaled


def _nearest(x: Tensor, sizes: Sequence[Size], pitches: Sequence[Tensor], exact: bool) -> Tensor:
    is_small = as_scalar(sum(sizes), torch.int64) <= _SMALL_IMAGE
    for axis, (old, new, pitch) in enumerate(zip(x.shape[2:], sizes, pitches, strict=True), 2):
        outputs = torch.arange(new, device=x.device)
        positions = ((outputs.to(pitch.dtype) + 0.5 * exact) * pitch).float().long()
        # The kernel for small images ignores the factor where a size stays the same or doubles.
        for ratio in (1, 2) if x.ndim == 4 and not exact else ():
            applies = is_small & (as_scalar(new, torch.int64) == old * ratio)
            positions = torch.where(applies, outputs // ratio, positions)
        x = take(x, axis, positions.clamp(max=old - 1))
    return x


def _resampled(x: Tensor, axis: int, new: Size, pitch: Tensor, cubic: bool) -> Tensor:
    old, outputs = x.shape[axis], torch.arange(new, dtype=x.dtype, device=x.device)
    points = (outputs + 0.5) * pitch - 0.5
    if not cubic:
        # Eager copies an axis whose size stays the same, whatever the factor.
        points = torch.where(as_scalar(new, torch.int64) == old, outputs, points.clamp(min=0))
    neighbours = points.floor()[:, None] + torch.arange(-cubic, 2 + cubic, device=x.device)
    distances = (neighbours - points[:, None]).abs()
    weights = _cubic_weights(distances) if cubic else 1 - distances
    return (take(x, axis, neighbours.long().clamp(0, old - 1)) * aligned(weights, x, axis)).sum(axis + 1)


def _cubic_weights(distances: Tensor, a: float = -0.75) -> Tensor:
    near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
    far = ((a * distances - 5 * a) * distances + 8 * a) * distances - 4 * a
    return torch.where(distances <= 1, near, far)


@substitutes(functional.affine_grid)
def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Any:
    spatial = per_axis(size, 1)[2:]
    if not is_dynamic(spatial) or theta.shape[1:] != (len(spatial), len(spatial) + 1):
        return NotImplemented

    def coordinates(length: Size) -> Tensor:
        doubled = torch.arange(length, device=theta.device) * 2 - (length - 1)
        span: Size = torch.sym_max(length - bool(align_corners), 1)
        return torch.div(doubled.to(theta.dtype), span)

    grids = torch.meshgrid(*map(coordinates, spatial), indexing="ij")
    points = torch.stack([*reversed(grids), torch.ones_like(grids[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, spatial)
