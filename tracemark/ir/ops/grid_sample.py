"""Sampling of `[batch, channels, *spatial]` at given coordinates."""

from dataclasses import dataclass
from functools import partial, reduce

import torch

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.types import TensorType, check, common_dtype

MODES = ("linear", "nearest", "cubic")
PADDINGS = ("zeros", "border", "reflection")
_CUBIC_SLOPE = -0.75


@define("grid_sample")
class GridSample:
    """Samples `x` at points. The last axis of `grid` has a coordinate in [-1, 1] per spatial axis, innermost first.

    What a point gives is unspecified if a coordinate is NaN, or is infinite and not clamped to the border.
    """

    @staticmethod
    def infer(x: TensorType, grid: TensorType, *, mode: str, padding: str, align_corners: bool) -> TensorType:
        check(x.rank == grid.rank > 2 and not dims.differ(grid.shape[-1], x.rank - 2), "the grid does not fit")
        check(common_dtype(x, grid).is_floating_point, "it takes floats")
        check(mode in MODES and padding in PADDINGS, "the mode or the padding is unknown")
        return x.with_shape((*x.shape[:2], *grid.shape[1:-1]))

    @staticmethod
    def decompose(b: Builder, x: Value, grid: Value, *, mode: str, padding: str, align_corners: bool) -> Value:
        batch, channels, *sizes = x.shape
        points = dims.product(grid.shape[1:-1])
        coordinates = b.reshape(widened(b, grid), (batch, 1, points, len(sizes)))
        by_axis = [
            _axis_taps(b, b.select(coordinates, 3, len(sizes) - 1 - axis), size, mode, padding, align_corners)
            for axis, size in enumerate(sizes)
        ]
        taps = reduce(partial(_combine, b), by_axis)
        count = taps.positions.shape[1]
        positions = b.expand(b.reshape(taps.positions, (batch, 1, count * points)), (batch, channels, count * points))
        read = b.gather_elements(b.reshape(widened(b, x), (batch, channels, taps.size)), positions, axis=2)
        read = b.where(b.unsqueeze(taps.inside, 1), b.reshape(read, (batch, channels, count, points)), 0.0)
        mixed = b.reduce_sum(b.mul(read, b.unsqueeze(taps.weights, 1)), axes=(2,))
        return b.cast(b.reshape(mixed, (batch, channels, *grid.shape[1:-1])), x.dtype)


def cubic_weight(b: Builder, distance: Value, slope: float) -> Value:
    """Return Keys's cubic kernel, at distances from 0 to 2. `slope` is its derivative at 1."""
    near = b.add(b.mul(b.sub(b.mul(distance, slope + 2), slope + 3), b.mul(distance, distance)), 1.0)
    far = b.mul(b.mul(b.sub(distance, 1.0), slope), b.mul(b.sub(distance, 2.0), b.sub(distance, 2.0)))
    weight: Value = b.where(b.less_equal(distance, 1.0), near, far)
    return weight


def neighbours(b: Builder, point: Value, axis: int, mode: str) -> tuple[Value, Value]:
    """Return the whole positions that interpolating at each point reads, along an axis of size 1, and their weights."""
    reach = 2 if mode == "cubic" else 1
    offsets = b.cast(b.sub(b.iota(2 * reach, axis, point.rank), reach - 1), point.dtype)
    base = b.floor(point)
    distance = b.abs(b.sub(b.sub(point, base), offsets))
    return b.add(base, offsets), cubic_weight(b, distance, _CUBIC_SLOPE) if mode == "cubic" else b.sub(1.0, distance)


@dataclass(frozen=True, slots=True)
class _Taps:
    """What each point reads of some flattened axes, of `size` elements. The tensors are `[batch, taps, points]`."""

    size: Dim
    positions: Value
    inside: Value
    weights: Value


def _confine(b: Builder, point: Value, size: Dim, padding: str, align_corners: bool) -> Value:
    if padding == "zeros":
        return point
    if padding == "reflection":
        edge = 0.0 if align_corners else -0.5
        span = b.tensor(dims.maximum(size - 1, 1) if align_corners else size, point.dtype)
        phase = b.fmod(b.abs(b.sub(point, edge)), b.mul(span, 2.0))
        point = b.add(b.minimum(phase, b.sub(b.mul(span, 2.0), phase)), edge)
    confined: Value = b.minimum(b.maximum(point, 0.0), size - 1)
    return confined


def _axis_taps(b: Builder, coordinate: Value, size: Dim, mode: str, padding: str, align_corners: bool) -> _Taps:
    half = b.mul(b.add(coordinate, 1.0), 0.5)
    point = b.mul(half, size - 1) if align_corners else b.sub(b.mul(half, size), 0.5)
    confine = partial(_confine, b, size=size, padding=padding, align_corners=align_corners)
    if mode == "nearest":
        positions, weights = b.round(confine(point)), b.full(point.shape, 1.0, point.dtype)
    elif mode == "linear":
        positions, weights = neighbours(b, confine(point), 1, mode)
    else:
        positions, weights = neighbours(b, point, 1, mode)
        positions = confine(positions)
    inside = b.logical_and(b.less_equal(0.0, positions), b.less(positions, size))
    return _Taps(size, b.cast(b.where(inside, positions, 0.0), torch.int64), inside, weights)


def _combine(b: Builder, outer: _Taps, inner: _Taps) -> _Taps:
    def pairwise(kind: str, first: Value, second: Value) -> Value:
        pairs = b.build(kind, b.unsqueeze(first, 2), b.unsqueeze(second, 1)).result
        return b.reshape(pairs, (first.shape[0], first.shape[1] * second.shape[1], first.shape[2]))

    return _Taps(
        outer.size * inner.size,
        pairwise("add", b.mul(outer.positions, inner.size), inner.positions),
        pairwise("logical_and", outer.inside, inner.inside),
        pairwise("mul", outer.weights, inner.weights),
    )
