"""Sampling grids."""

from collections.abc import Sequence
from functools import partial

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.ir import Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.grid_sample import MODES, PADDINGS


@lowers("aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d", "aten._grid_sampler_2d_cpu_fallback")
def grid_sample(
    b: LoweringBuilder, x: Value, grid: Value, mode_number: int, padding_number: int, align_corners: bool
) -> Value:
    """Projections give coordinates that are not finite. Eager moves them to an edge, or gives NaN or 0."""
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
