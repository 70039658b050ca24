"""The ops of object detectors, with the meaning of torchvision's CPU kernels.

A box is `(x1, y1, x2, y2)`. The ops that pool take images as `[batch, channels, height, width]`, boxes in the pixels of
those images, and the image that each box lies in. They divide a box into `size` bins, and give one value for each.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim, Symbol
from tracemark.ir.graph import Value
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import Shape, TensorType, check, common_dtype

POOLING_FLOOR = torch.finfo(torch.float32).min
"""Where the search for the maximum of a bin starts, in any dtype."""


def _check_boxes(boxes: TensorType, labels: TensorType | None) -> None:
    check(boxes.dtype in (torch.float32, torch.float64), "the boxes are not float32 or float64")
    check(boxes.rank == 2 and not dims.differ(boxes.shape[1], 4), "a box does not have four coordinates")
    if labels is not None:
        check(not labels.conflicts_with(TensorType(torch.int64, boxes.shape[:1])), "it takes one int64 for each box")


def corners(b: Builder, boxes: Value) -> tuple[Value, Value]:
    """Return the `(x1, y1)` and the `(x2, y2)` of a box, or of each of several."""
    return b.slice(boxes, -1, 0, 2), b.slice(boxes, -1, 2, 4)


def _area(b: Builder, sides: Value) -> Value:
    return b.build("mul", b.select(sides, -1, 0), b.select(sides, -1, 1)).result


@define("nms")
class NonMaximumSuppression:
    """Tells which boxes to keep. A box goes if its overlap with an earlier one that was kept is above `threshold`.

    The overlap is the intersection over the union. With `classes`, which count from 0, only boxes of one class compete.
    """

    @staticmethod
    def infer(boxes: TensorType, classes: TensorType | None = None, *, threshold: float) -> TensorType:
        _check_boxes(boxes, classes)
        return TensorType(torch.bool, boxes.shape[:1])

    @staticmethod
    def decompose(b: Builder, boxes: Value, classes: Value | None = None, *, threshold: float) -> Value:
        count = boxes.shape[0]
        starts, ends = corners(b, boxes)
        areas, positions = _area(b, b.sub(ends, starts)), b.iota(count)

        def suppress(b: Builder, step: Value, kept: Value) -> list[Value]:
            def own(values: Value) -> Value:
                return b.build("gather", values, step, axis=0).result

            shared = _area(b, b.maximum(b.sub(b.minimum(ends, own(ends)), b.maximum(starts, own(starts))), 0.0))
            overlaps = b.div(shared, b.sub(b.add(own(areas), areas), shared))
            rivals = b.logical_and(own(kept), b.less(step, positions))
            if classes is not None:
                rivals = b.logical_and(rivals, b.equal(classes, own(classes)))
            return [b.logical_and(kept, b.logical_not(b.logical_and(rivals, b.less(threshold, overlaps))))]

        everything = b.full([count], True, torch.bool)
        body = b.region([INDEX_SCALAR, everything.type], suppress)
        return b.build("scan", everything, regions=[body], length=count, rows=()).result


def _pooled_type(x: TensorType, boxes: TensorType, images: TensorType, size: Shape) -> TensorType:
    _check_boxes(boxes, images)
    check(x.rank == 4 and len(size) == 2, "it pools two spatial axes")
    return TensorType(common_dtype(x, boxes), (boxes.shape[0], x.shape[1], *size))


def for_each_box(b: Builder, boxes: Value, images: Value, pool: Callable[[Builder, Value, Value], Value]) -> Value:
    """Stack `pool(builder, box, image)` for all boxes. A loop keeps the memory that it needs to that of one box."""

    def step(b: Builder, index: Value) -> list[Value]:
        return [pool(b, b.gather(boxes, index, axis=0), b.gather(images, index, axis=0))]

    body = b.region([INDEX_SCALAR], step)
    return b.build("scan", regions=[body], length=boxes.shape[0], rows=(body.results[0].type,)).result


@dataclass(frozen=True, slots=True)
class _Taps:
    """The pixels that the bins of a box read along one axis. The tensors are `[bins, taps]`."""

    positions: Value
    inside: Value
    weights: Value


@define("roi_align")
class RoiAlign:
    """Averages bilinear samples of each bin: `samples` along each axis, or for 0 about one for each pixel.

    With `aligned`, the centre of the first pixel is at 0.5. Without it, that is at 0, and no side is shorter than 1.
    """

    @staticmethod
    def infer(
        x: TensorType, boxes: TensorType, images: TensorType, *, size: Shape, samples: int, aligned: bool
    ) -> TensorType:
        check(samples >= 0, "the number of samples is negative")
        return _pooled_type(x, boxes, images, size)

    @staticmethod
    def decompose(
        b: Builder, x: Value, boxes: Value, images: Value, *, size: Shape, samples: int, aligned: bool
    ) -> Value:
        batch, channels, height, width = x.shape
        pixels = b.reshape(b.move_axis(x, 1, -1), (batch * height * width, channels))

        def pool(b: Builder, box: Value, image: Value) -> Value:
            start, end = corners(b, b.sub(box, 0.5) if aligned else box)
            sides = b.sub(end, start) if aligned else b.maximum(b.sub(end, start), 1.0)
            pitches = [b.div(b.select(sides, 0, 1 - axis), size[axis]) for axis in (0, 1)]
            grid = [b.tensor(samples, x.dtype) if samples else b.ceil(pitch) for pitch in pitches]
            if aligned and not samples:
                b.require(b.less_equal(0.0, b.mul(*grid)), message="expected boxes that end after they start")
            counts = [
                samples or _as_count(b, count, f"roi_align_{axis}") for axis, count in zip("yx", grid, strict=True)
            ]
            rows = _taps(b, b.select(start, 0, 1), pitches[0], size[0], grid[0], counts[0], height)
            columns = _taps(b, b.select(start, 0, 0), pitches[1], size[1], grid[1], counts[1], width)

            inside = _pairwise(b, "logical_and", rows.inside, columns.inside)
            positions = b.where(inside, _pairwise(b, "add", b.mul(rows.positions, width), columns.positions), 0)
            weights = b.where(inside, _pairwise(b, "mul", rows.weights, columns.weights), 0.0)
            read = b.gather(pixels, b.add(positions, b.mul(image, height * width)), axis=0)
            means = b.div(b.matmul(b.unsqueeze(weights, 1), read), counts[0] * counts[1])
            return b.move_axis(b.reshape(means, (*size, channels)), -1, 0)

        return for_each_box(b, boxes, images, pool)


def _as_count(b: Builder, number: Value, name: str) -> Dim:
    """Turn a 0-d tensor into a size of at least 1. Its name need not be unique, since it never leaves the loop."""
    count = Symbol(name, 1).dim
    b.bind_size(b.maximum(b.cast(number, torch.int64), 1), binds=(count,))
    return count


def _taps(b: Builder, start: Value, pitch: Value, bins: Dim, grid: Value, count: Dim, length: Dim) -> _Taps:
    """Return two taps for each of `count` samples of a bin. `grid` is that count before it was raised to 1."""
    edges = b.add(start, b.mul(b.cast(b.iota(bins, 0, 2), start.dtype), pitch))
    points = b.add(edges, b.div(b.mul(b.add(b.cast(b.iota(count), start.dtype), 0.5), pitch), grid))
    inside = b.logical_and(b.logical_and(b.less_equal(-1.0, points), b.less_equal(points, length)), b.less(0.0, grid))
    points = b.minimum(b.maximum(points, 0.0), length - 1)
    low = b.floor(points)
    high, fraction = b.minimum(b.add(low, 1.0), length - 1), b.sub(points, low)
    return _Taps(
        b.cast(b.concat([low, high], 1), torch.int64),
        b.concat([inside, inside], 1),
        b.concat([b.sub(1.0, fraction), fraction], 1),
    )


def _pairwise(b: Builder, kind: str, rows: Value, columns: Value) -> Value:
    """Combine the `[bins, taps]` of two axes into those of the plane."""
    (row_bins, row_taps), (column_bins, column_taps) = rows.shape, columns.shape
    pairs = b.build(kind, b.reshape(rows, (row_bins, 1, row_taps, 1)), b.unsqueeze(columns, 1)).result
    return b.reshape(pairs, (row_bins * column_bins, row_taps * column_taps))


@define("roi_pool")
class RoiPool:
    """Takes the maximum of the whole pixels in each bin, passing over NaN. A bin outside the image gives 0."""

    @staticmethod
    def infer(x: TensorType, boxes: TensorType, images: TensorType, *, size: Shape) -> TensorType:
        return _pooled_type(x, boxes, images, size)

    @staticmethod
    def decompose(b: Builder, x: Value, boxes: Value, images: Value, *, size: Shape) -> Value:
        batch, channels, height, width = x.shape
        numbers = b.move_axis(b.where(b.less(POOLING_FLOOR, x), x, POOLING_FLOOR), 1, -1)
        lines = b.reshape(numbers, (batch * height, width, channels))

        def pool(b: Builder, box: Value, image: Value) -> Value:
            rows, columns = whole_bins(b, box, size, (height, width), inclusive=True)
            strips = b.gather(lines, b.add(rows.positions(b, "roi_pool_y"), b.mul(image, height)), axis=0)
            bins = b.gather(b.reduce_max(strips, axes=(1,)), columns.positions(b, "roi_pool_x"), axis=2)
            peaks = b.move_axis(b.reshape(b.reduce_max(bins, axes=(3,)), (*size, channels)), -1, 0)
            return b.build("where", b.less(0, bin_areas(b, rows, columns)), peaks, 0.0).result

        return for_each_box(b, boxes, images, pool)


@dataclass(frozen=True, slots=True)
class Bins:
    """The whole pixels that each bin of a box covers along one axis, from `start` up to `stop`, as `[bins, 1]`."""

    start: Value
    stop: Value

    def lengths(self, b: Builder) -> Value:
        return b.build("sub", self.stop, self.start).result

    def positions(self, b: Builder, size_name: str) -> Value:
        """Return the pixels as `[bins, longest]`. A short bin repeats its last, and an empty one any valid pixel."""
        longest = _as_count(b, b.reshape(b.reduce_max(self.lengths(b), axes=(0,)), ()), size_name)
        return b.build("maximum", b.minimum(b.add(self.start, b.iota(longest)), b.sub(self.stop, 1)), 0).result


def whole_bins(b: Builder, box: Value, size: Shape, limits: Shape, *, inclusive: bool) -> tuple[Bins, Bins]:
    """Round a box to pixels and divide its rows and its columns into bins, which overlap, and end at the `limits`."""
    # C rounds a half away from zero, where `round` goes to the even neighbour. A cast cuts towards zero.
    first, last = corners(b, b.sub(b.cast(b.add(box, box), torch.int64), b.cast(box, torch.int64)))
    sides = b.cast(b.maximum(b.add(b.sub(last, first), int(inclusive)), 1), box.dtype)

    def along(axis: int) -> Bins:
        pitch, numbers = b.div(b.select(sides, 0, 1 - axis), size[axis]), b.cast(b.iota(size[axis], 0, 2), box.dtype)
        edges = b.floor(b.mul(numbers, pitch)), b.ceil(b.mul(b.add(numbers, 1.0), pitch))
        placed = (b.add(b.cast(edge, torch.int64), b.select(first, 0, 1 - axis)) for edge in edges)
        return Bins(*(b.minimum(b.maximum(edge, 0), limits[axis]) for edge in placed))

    return along(0), along(1)


def bin_areas(b: Builder, rows: Bins, columns: Bins) -> Value:
    return b.build("mul", rows.lengths(b), b.flatten(columns.lengths(b))).result
