"""Sampling grids."""

from collections.abc import Sequence

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.ir import Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.grid_sample import MODES, PADDINGS


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(b: LoweringBuilder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    sampled: Value = b.grid_sample(x, grid, mode=MODES[mode], padding=PADDINGS[padding], align_corners=align_corners)
    return sampled


@lowers(aten.affine_grid_generator)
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
