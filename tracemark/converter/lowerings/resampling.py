"""Resampling along one axis, with eager's own arithmetic for the coordinates and the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tracemark.converter.lowerings.windows import Windows, aligned, without_axis
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.ops.grid_sample import cubic_weight, neighbours


@dataclass(frozen=True, slots=True)
class Stretch:
    """The change of one axis from its old size to another."""

    axis: int
    old: Dim
    new: Dim
    factor: float | None
    """The scale factor, when coordinates follow it and it may differ from the ratio of the sizes."""
    align_corners: bool

    def pitch(self, b: Builder, dtype: torch.dtype) -> Value:
        """Return the distance between neighbouring outputs, in input pixels."""
        if self.factor:
            return b.tensor(1 / self.factor, dtype)
        if self.align_corners:
            span = (self.old - 1) * dims.minimum(self.new - 1, 1)
            return b.build("div", b.tensor(span, dtype), dims.maximum(self.new - 1, 1)).result
        return b.build("div", b.tensor(self.old, dtype), self.new).result

    def points(self, b: Builder, dtype: torch.dtype, offset: float) -> Value:
        """Return how far from the input's edge each output's pixel is, measured `offset` into that pixel."""
        return b.build("mul", b.add(b.cast(b.iota(self.new), dtype), offset), self.pitch(b, dtype)).result

    def is_unchanged(self, b: Builder) -> Value:
        return b.build("equal", b.tensor(self.old, torch.int64), self.new).result


def _mix(b: Builder, taps: Value, weights: Value, axis: int) -> Value:
    return without_axis(b, b.reduce_sum(b.mul(taps, weights), axes=(axis,)), axis)


def interpolate(b: Builder, x: Value, stretch: Stretch, mode: str) -> Value:
    offset = 0.0 if stretch.align_corners else 0.5
    points = b.sub(stretch.points(b, x.dtype, offset), offset)
    if mode == "linear":
        # Eager copies an axis whose size stays the same, whatever the scale factor.
        points = b.where(stretch.is_unchanged(b), b.cast(b.iota(stretch.new), x.dtype), b.maximum(points, 0.0))
    positions, weights = neighbours(b, b.with_rank(points, 2), 0, mode)
    positions = b.minimum(b.maximum(b.cast(positions, torch.int64), 0), stretch.old - 1)
    return _mix(b, b.gather(x, positions, axis=stretch.axis), aligned(b, weights, x, stretch.axis), stretch.axis)


def _lanczos_weight(b: Builder, distance: Value) -> Value:
    angle = b.mul(distance, math.pi)
    weight = b.div(b.mul(b.sin(angle), b.sin(b.div(angle, 3.0))), b.div(b.mul(angle, angle), 3.0))
    return b.build("where", b.less(distance, 1e-8), 1.0, weight).result


_FILTERS: dict[str, tuple[int, Callable[[Builder, Value], Value]]] = {
    "linear": (1, lambda b, distance: b.sub(1.0, distance)),
    "cubic": (2, lambda b, distance: cubic_weight(b, distance, -0.5)),
    "lanczos": (3, _lanczos_weight),
}
"""Each antialiasing filter's radius, and its weight at a distance within that."""


def antialias(b: Builder, x: Value, stretch: Stretch, mode: str) -> Value:
    """Resample with a filter that widens when shrinking, to cover every pixel. At an edge it is cut and rescaled."""
    radius, weight_at = _FILTERS[mode]
    centres = stretch.points(b, x.dtype, 0.5)
    spread = b.maximum(stretch.pitch(b, x.dtype), 1.0)
    if stretch.factor:
        centres = b.where(stretch.is_unchanged(b), b.add(b.cast(b.iota(stretch.new), x.dtype), 0.5), centres)
        spread = b.where(stretch.is_unchanged(b), 1.0, spread)
        most_spread: Dim = math.ceil(1 / stretch.factor)
    else:
        most_spread = dims.ceil_divide(stretch.old, dims.maximum(stretch.new - stretch.align_corners, 1))
    reach = b.mul(spread, float(radius))
    start, stop = (b.cast(b.add(edge, 0.5), torch.int64) for edge in (b.sub(centres, reach), b.add(centres, reach)))
    width = dims.minimum(2 * radius * most_spread + 1, stretch.old)
    windows = Windows(b.maximum(start, 0), b.minimum(stop, stretch.old), width)

    positions = windows.positions(b)
    distance = b.div(b.abs(b.add(b.sub(b.cast(positions, x.dtype), centres), 0.5)), spread)
    counted = b.logical_and(b.less(positions, windows.stop), b.less(distance, float(radius)))
    weights = b.where(counted, weight_at(b, distance), 0.0)
    total = b.reduce_sum(weights, axes=(0,))
    weights = b.div(weights, b.where(b.equal(total, 0.0), 1.0, total))
    return _mix(b, windows.read(b, x, stretch.axis, 0.0), aligned(b, weights, x, stretch.axis), stretch.axis)
