"""Interpolation to new spatial sizes, and at the points of a sampling grid."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.windows import has_layer_kernels, per_axis
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.grid_sample import MODES, PADDINGS
from tracemark.ir.ops.resampling import Stretch, antialias, interpolate, separably
from tracemark.ir.refusals import Unsupported

_LARGEST_EXACT_DENOMINATOR = 1 << 16
"""The largest denominator of a scale factor whose product with a size is not rounded in float64."""
_SAFE_FACTORS = range(1, 41)
"""The whole factors for which eager's float32 coordinates repeat every pixel equally often."""
_SMALL_IMAGE = 128
"""Eager enlarges an image with another kernel when the result's height and width add up to no more than this."""


def _scaled_size(b: LoweringBuilder, size: Dim, factor: float) -> Dim:
    if isinstance(size, int):
        return int(size * factor)
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= _LARGEST_EXACT_DENOMINATOR:
        return size * numerator // denominator
    example = None if size.example is None else int(size.example * factor)
    return b.as_size(b.mul(b.tensor(size, torch.float64), factor), lower=0, example=example)


def _stretches(
    b: LoweringBuilder, x: Value, sizes: Sequence[Dim] | None, scales: Sequence[Any], align_corners: bool
) -> list[Stretch]:
    """Return how each spatial axis changes. `scales` holds one optional list, or an optional number for each axis."""
    factors: Sequence[Any] = scales[0] if isinstance(scales[0], Sequence) else per_axis(scales, x.rank - 2)
    if not all(isinstance(factor, int | float | None) for factor in factors):
        raise Unsupported("its scale factor is computed when the model runs; pass the output size instead")
    b.ensure_at_most(1, x.shape[1])
    stretches = []
    for axis, (old, factor) in enumerate(zip(x.shape[2:], factors, strict=True), 2):
        new = _scaled_size(b, old, factor) if sizes is None else sizes[axis - 2]
        b.ensure_at_most(1, old)
        b.ensure_at_most(1, new)
        numerator, denominator = (factor or 0).as_integer_ratio()
        follows_sizes = align_corners or numerator <= 0 or old * numerator == new * denominator
        stretches.append(Stretch(axis, old, new, None if follows_sizes else factor, align_corners))
    return stretches


def _interpolated(
    mode: str, b: LoweringBuilder, x: Value, sizes: Sequence[Dim] | None, align_corners: bool, *scales: Any
) -> Value:
    stretches = _stretches(b, x, sizes, scales, align_corners)
    if not has_layer_kernels(x.dtype) or any(one.factor for one in stretches):
        return separably(b, x, stretches, interpolate, mode)
    # ONNX Runtime takes three axes for a volume, and would spread a NaN across channels.
    image = b.unsqueeze(x, 2) if x.rank == 3 else x
    sizes = [one.new for one in stretches]
    resized = b.resize(image, sizes=(*image.shape[2 : -len(sizes)], *sizes), mode=mode, align_corners=align_corners)
    return b.reshape(resized, (*x.shape[:2], *sizes))


def _antialiased(
    mode: str, b: LoweringBuilder, x: Value, sizes: Sequence[Dim] | None, align_corners: bool, *scales: Any
) -> Value:
    stretches = _stretches(b, x, sizes, scales, align_corners)
    if not x.dtype.is_floating_point or align_corners or any(one.factor for one in stretches):
        return separably(b, x, stretches, antialias, mode)
    return b.build("antialiased_resize", x, sizes=[one.new for one in stretches], mode=mode).result


def _nearest_positions(b: Builder, x: Value, stretch: Stretch, exact: bool, result_sizes: Sequence[Dim]) -> Value:
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.rank != 4:
        return _rounded_positions(b, stretch, exact, dtype)
    is_small = b.less_equal(b.tensor(sum(result_sizes, start=0), torch.int64), _SMALL_IMAGE)
    large = _rounded_positions(b, stretch, exact, dtype)
    return b.build("where", is_small, _small_image_positions(b, stretch, exact), large).result


def _rounded_positions(b: Builder, stretch: Stretch, exact: bool, dtype: torch.dtype) -> Value:
    points = stretch.points(b, dtype, 0.5 * exact)
    return b.cast(b.cast(points, torch.float32), torch.int64)


def _small_image_positions(b: Builder, stretch: Stretch, exact: bool) -> Value:
    """Return the pixels that eager's kernel for small images reads.

    That kernel always computes in float32, and ignores the scale factor where a size stays the same or doubles.
    """
    positions = _rounded_positions(b, stretch, exact, torch.float32)
    for ratio in (1, 2) if stretch.factor and not exact else ():
        applies = b.equal(b.tensor(stretch.old * ratio, torch.int64), stretch.new)
        positions = b.where(applies, b.div(b.iota(stretch.new), ratio), positions)
    return positions


def _nearest(exact: bool, b: LoweringBuilder, x: Value, sizes: Sequence[Dim] | None, *scales: Any) -> Value:
    stretches = _stretches(b, x, sizes, scales, align_corners=False)
    factors = [None if one.factor else dims.exact_quotient(one.new, one.old) for one in stretches]
    if has_layer_kernels(x.dtype) and all(factor in _SAFE_FACTORS for factor in factors):
        return b.build("repeat_pixels", x, factors=factors).result
    for stretch in reversed(stretches):
        positions = _nearest_positions(b, x, stretch, exact, [one.new for one in stretches])
        x = b.gather(x, b.minimum(positions, stretch.old - 1), axis=stretch.axis)
    return x


lowers("aten.upsample_nearest1d", "aten.upsample_nearest2d", "aten.upsample_nearest3d")(partial(_nearest, False))
lowers("aten._upsample_nearest_exact1d", "aten._upsample_nearest_exact2d", "aten._upsample_nearest_exact3d")(
    partial(_nearest, True)
)
lowers("aten.upsample_linear1d", "aten.upsample_bilinear2d", "aten.upsample_trilinear3d")(
    partial(_interpolated, "linear")
)
lowers("aten.upsample_bicubic2d")(partial(_interpolated, "cubic"))
lowers("aten._upsample_bilinear2d_aa")(partial(_antialiased, "linear"))
lowers("aten._upsample_bicubic2d_aa")(partial(_antialiased, "cubic"))
lowers("aten._upsample_lanczos2d_aa")(partial(_antialiased, "lanczos"))


@lowers("aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d", "aten._grid_sampler_2d_cpu_fallback")
def grid_sample(
    b: LoweringBuilder, x: Value, grid: Value, mode_number: int, padding_number: int, align_corners: bool
) -> Value:
    # Projections give coordinates that are not finite. Eager moves them to an edge, or gives NaN or 0.
    mode, padding, is_volume = MODES[mode_number], PADDINGS[padding_number], x.rank == 5
    sample = partial(b.build, "grid_sample", x, mode=mode, padding=padding, align_corners=align_corners)
    nan_unless_finite = b.mul(grid, 0.0)
    if padding != "zeros" and mode != "cubic":
        lost = b.is_nan(grid if padding == "border" else nan_unless_finite)
        return sample(b.where(lost, 1.0 if is_volume else -1.0, grid)).result
    by_point = b.reshape(b.reduce_sum(nan_unless_finite, axes=(grid.rank - 1,)), (grid.shape[0], 1, *grid.shape[1:-1]))
    if mode == "nearest" or is_volume:
        return b.build("where", b.is_nan(by_point), 0.0, sample(grid).result).result
    return b.build("add", sample(grid).result, by_point).result


@lowers("aten.affine_grid_generator")
def affine_grid(b: LoweringBuilder, theta: Value, size: Sequence[Dim], align_corners: bool) -> Value:
    spatial, transform = size[2:], widened(b, theta)
    count = len(spatial)

    def coordinates(axis: int) -> Value:
        length = spatial[axis]
        doubled = b.cast(b.sub(b.mul(b.iota(length, axis, count + 1), 2), length - 1), transform.dtype)
        return b.expand(b.div(doubled, dims.maximum(length - align_corners, 1)), (*spatial, 1))

    homogeneous = [*map(coordinates, reversed(range(count))), b.full((*spatial, 1), 1.0, transform.dtype)]
    points = b.reshape(b.concat(homogeneous, -1), (dims.product(spatial), count + 1))
    moved = b.matmul(points, b.swap_axes(transform, 1, 2))
    return b.cast(b.reshape(moved, (theta.shape[0], *spatial, count)), theta.dtype)
