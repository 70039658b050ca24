"""Resampling, one axis at a time, with eager's own arithmetic for the coordinates and the weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.grid_sample import cubic_weight, neighbours
from tracemark.ir.types import Shape, TensorType, check
from tracemark.ir.windows import Windows, aligned, without_axis

_MOST_BINARY_PLACES = 22
"""The most that eager gives a weight for bytes, so that their sum fits an int32."""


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
        starts = b.cast(b.iota(self.new), dtype)
        return b.build("mul", b.add(starts, offset) if offset else starts, self.pitch(b, dtype)).result

    def is_unchanged(self, b: Builder) -> Value:
        return b.build("equal", b.tensor(self.old, torch.int64), self.new).result


def separably(b: Builder, x: Value, stretches: Sequence[Stretch], resample: Callable[..., Value], mode: str) -> Value:
    """Apply `interpolate` or `antialias` along each axis that changes."""
    result = widened(b, x)
    # Bytes are rounded after each axis, so the order is eager's.
    for stretch in reversed(stretches) if x.dtype == torch.uint8 else stretches:
        if stretch.old == stretch.new and not stretch.factor:
            continue
        # Gathering whole rows is several times faster than gathering single elements.
        axis = min(stretch.axis, x.rank - 2)
        resampled = resample(b, b.swap_axes(result, axis, stretch.axis), replace(stretch, axis=axis), mode)
        result = b.swap_axes(resampled, axis, stretch.axis)
    return b.cast(result, x.dtype)


def _mix(b: Builder, taps: Value, weights: Value, axis: int) -> Value:
    return without_axis(b, b.reduce_sum(b.mul(taps, weights), axes=(axis,)), axis)


def _weight_dtype(x: Value) -> torch.dtype:
    return torch.float64 if x.dtype == torch.uint8 else x.dtype


def _mix_bytes(b: Builder, x: Value, stretch: Stretch, positions: Value, weights: Value) -> Value:
    """Mix pixels in eager's fixed point, whose weights have as many binary places as let the largest fit an int16."""
    candidates = b.constant(2.0 ** torch.arange(_MOST_BINARY_PLACES + 1, dtype=torch.float64, device="cpu"))
    largest = b.reshape(b.reduce_max(weights, axes=(0, 1)), ())
    fits = b.less(b.add(b.mul(largest, candidates), 0.5), 2.0**15)
    one = b.reduce_max(b.where(fits, candidates, 1.0), axes=(0,))
    whole = b.cast(
        b.add(b.mul(weights, one), b.where(b.less(weights, 0.0), -0.5, b.tensor(0.5, one.dtype))), torch.int32
    )
    taps = b.cast(b.gather(x, positions, axis=stretch.axis), torch.int32)
    total, unit = _mix(b, taps, aligned(b, whole, x, stretch.axis), stretch.axis), b.cast(one, torch.int32)
    levels = b.div(b.add(total, b.div(unit, 2)), unit)
    mixed = b.cast(b.minimum(b.maximum(levels, 0), 255), torch.uint8)
    if not stretch.factor:
        return mixed
    # An axis whose size stays the same is copied, whatever the scale factor.
    copied = b.gather(x, b.minimum(b.iota(stretch.new), stretch.old - 1), axis=stretch.axis)
    return b.build("where", stretch.is_unchanged(b), copied, mixed).result


def _without_repeats(b: Builder, positions: Value, weights: Value) -> Value:
    """Give the first tap of a pixel the weights of all its taps, which eager adds before it rounds them."""
    is_same = b.equal(b.unsqueeze(positions, 1), positions)
    totals = _mix(b, b.cast(is_same, weights.dtype), weights, 1)
    earlier = b.pad(b.slice(positions, 0, 0, positions.shape[0] - 1), -1, before=(1, 0), after=(0, 0))
    return b.build("where", b.equal(positions, earlier), 0.0, totals).result


def _neighbours(b: Builder, stretch: Stretch, mode: str, dtype: torch.dtype) -> tuple[Value, Value]:
    """Return the pixels that each output reads and their weights, as `[taps, outputs]`. An edge's pixel repeats."""
    offset = 0.0 if stretch.align_corners else 0.5
    points = b.sub(stretch.points(b, dtype, offset), offset)
    if mode == "linear":
        # Eager copies an axis whose size stays the same, whatever the scale factor.
        points = b.where(stretch.is_unchanged(b), b.cast(b.iota(stretch.new), dtype), b.maximum(points, 0.0))
    positions, weights = neighbours(b, b.with_rank(points, 2), 0, mode)
    return b.minimum(b.maximum(b.cast(positions, torch.int64), 0), stretch.old - 1), weights


def interpolate(b: Builder, x: Value, stretch: Stretch, mode: str) -> Value:
    positions, weights = _neighbours(b, stretch, mode, _weight_dtype(x))
    if x.dtype == torch.uint8:
        return _mix_bytes(b, x, stretch, positions, _without_repeats(b, positions, weights))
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
    dtype = _weight_dtype(x)
    centres = stretch.points(b, dtype, 0.5)
    spread = b.maximum(stretch.pitch(b, dtype), 1.0)
    if stretch.factor:
        centres = b.where(stretch.is_unchanged(b), b.add(b.cast(b.iota(stretch.new), dtype), 0.5), centres)
        spread = b.where(stretch.is_unchanged(b), 1.0, spread)
        most_spread: Dim = math.ceil(1 / stretch.factor)
    else:
        most_spread = dims.ceil_divide(stretch.old, dims.maximum(stretch.new - stretch.align_corners, 1))
    reach = b.mul(spread, float(radius))
    start, stop = (b.cast(b.add(edge, 0.5), torch.int64) for edge in (b.sub(centres, reach), b.add(centres, reach)))
    width = dims.minimum(2 * radius * most_spread + 1, stretch.old)
    windows = Windows(b.maximum(start, 0), b.minimum(stop, stretch.old), width)

    positions = windows.positions(b)
    distance = b.div(b.abs(b.add(b.sub(b.cast(positions, dtype), centres), 0.5)), spread)
    counted = b.logical_and(b.less(positions, windows.stop), b.less(distance, float(radius)))
    weights = b.where(counted, weight_at(b, distance), 0.0)
    total = b.reduce_sum(weights, axes=(0,))
    weights = b.div(weights, b.where(b.equal(total, 0.0), 1.0, total))
    if x.dtype == torch.uint8:
        return _mix_bytes(b, x, stretch, b.minimum(positions, stretch.old - 1), weights)
    return _mix(b, windows.read(b, x, stretch.axis, 0.0), aligned(b, weights, x, stretch.axis), stretch.axis)


@define("antialiased_resize")
class AntialiasedResize:
    """Resamples an image to the `sizes` with `antialias`. The mode is "linear", "cubic" or "lanczos"."""

    @staticmethod
    def infer(x: TensorType, *, sizes: Shape, mode: str) -> TensorType:
        check(x.rank == len(sizes) + 2 and x.dtype.is_floating_point, "it takes floats with a batch and channels")
        check(mode in _FILTERS, "the mode is unknown")
        return x.with_shape((*x.shape[:2], *sizes))

    @staticmethod
    def decompose(b: Builder, x: Value, *, sizes: Shape, mode: str) -> Value:
        stretches = [Stretch(axis, x.shape[axis], new, None, False) for axis, new in enumerate(sizes, 2)]
        return separably(b, x, stretches, antialias, mode)
