"""torchvision's operators. They are registered by name, so torchvision need not be installed."""

import math

import numpy as np
import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.sorting import sorted_along
from tracemark.ir import Builder, Dim, Shape, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.detection import bin_areas, corners, for_each_box, whole_bins
from tracemark.ir.ops.products import window_count
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import is_half


@lowers("torchvision::nms")
def nms(b: LoweringBuilder, boxes: Value, scores: Value, threshold: float, classes: Value | None = None) -> Value:
    if not isinstance(threshold, int | float):
        raise Unsupported("its iou_threshold is known only at run time; pass a fixed number")
    boxes, order = widened(b, boxes), sorted_along(b, scores, 0, descending=True)[1]
    operands = [b.gather(one, order, axis=0) for one in (boxes, classes) if one is not None]
    kept = b.nms(*operands, threshold=_rounded_down(threshold) if boxes.dtype == torch.float32 else float(threshold))
    count = b.new_size(upper=dims.bounds(boxes.shape[0])[1])
    return b.build("gather", order, b.flatten(b.nonzero(kept, binds=(count,))), axis=0).result


@lowers("tracemark::nms_by_class")
def nms_by_class(b: LoweringBuilder, boxes: Value, scores: Value, classes: Value, threshold: float) -> Value:
    _, numbered, _ = b.call(aten._unique2.default, classes, True, True, False)
    return nms(b, boxes, scores, threshold, numbered)


def _rounded_down(threshold: float) -> float:
    """Return the float32 that the same float32 numbers exceed. Eager compares them with the threshold in float64."""
    nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(-math.inf)) if float(nearest) > threshold else nearest)


def _regions(b: Builder, x: Value, rois: Value, scale: float) -> tuple[Value, Value, Value]:
    """Return the operands of an op that pools, given rows of `(image, x1, y1, x2, y2)`."""
    if not isinstance(scale, int | float):
        raise Unsupported("its spatial_scale is known only at run time; multiply the boxes by it instead")
    rois = widened(b, rois)
    return widened(b, x), b.mul(b.slice(rois, 1, 1, 5), scale), b.cast(b.select(rois, 1, 0), torch.int64)


def _without_second_result(b: LoweringBuilder, pooled: Value) -> tuple[Value, None]:
    if b.is_read(1):
        raise Unsupported("its second result is meant for the backward pass; call the function in torchvision.ops")
    return pooled, None


def _refuse_half(x: Value) -> None:
    if is_half(x.dtype):
        raise Unsupported("in 16 bits, rounding decides which pixels a bin holds; cast its arguments with .float()")


@lowers("torchvision::roi_align")
def roi_align(
    b: LoweringBuilder, x: Value, rois: Value, scale: float, height: Dim, width: Dim, samples: int, aligned: bool
) -> Value:
    pooled = b.roi_align(*_regions(b, x, rois, scale), size=(height, width), samples=max(samples, 0), aligned=aligned)
    return b.cast(pooled, x.dtype)


@lowers("torchvision::roi_pool")
def roi_pool(b: LoweringBuilder, x: Value, rois: Value, scale: float, *size: Dim) -> tuple[Value, None]:
    _refuse_half(x)
    return _without_second_result(b, b.roi_pool(*_regions(b, x, rois, scale), size=size))


@lowers("torchvision::ps_roi_align")
def position_sensitive_roi_align(
    b: LoweringBuilder, x: Value, rois: Value, scale: float, height: Dim, width: Dim, samples: int
) -> tuple[Value, None]:
    """Pool as `roi_align` does, and keep for each bin the channels that belong to it."""
    features, boxes, images = _regions(b, x, rois, scale)
    count, bins, channels = boxes.shape[0], height * width, x.shape[1] // (height * width)
    if samples <= 0:
        # Eager takes no samples of an inverted or empty box, and divides by their number all the same.
        start, end = corners(b, b.sub(boxes, 0.5))
        sides = b.sub(end, start)
        rows, columns = (b.ceil(b.div(b.slice(sides, 1, i, i + 1), n)) for i, n in ((1, height), (0, width)))
        boxes = b.where(b.less(0.0, b.minimum(rows, columns)), boxes, 0.0)
    pooled = b.roi_align(features, boxes, images, size=(height, width), samples=max(samples, 0), aligned=True)
    own = b.gather(b.reshape(pooled, (count, channels, bins * bins)), b.mul(b.iota(bins), bins + 1), axis=2)
    if samples <= 0:
        own = b.where(b.unsqueeze(b.equal(b.mul(rows, columns), 0.0), 2), math.nan, own)
    return _without_second_result(b, b.cast(b.reshape(own, (count, channels, height, width)), x.dtype))


@lowers("torchvision::ps_roi_pool")
def position_sensitive_roi_pool(
    b: LoweringBuilder, x: Value, rois: Value, scale: float, *size: Dim
) -> tuple[Value, None]:
    """Average the whole pixels of each bin, in the channels that belong to that bin."""
    _refuse_half(x)
    features, boxes, images = _regions(b, x, rois, scale)
    batch, channels, height, width = x.shape
    bins = dims.product(size)
    planes = b.reshape(features, (batch, channels // bins, bins, height * width))
    pixels = b.reshape(b.move_axis(planes, 1, -1), (batch * bins * height * width, channels // bins))

    def pool(b: Builder, box: Value, image: Value) -> Value:
        # Unlike `roi_pool`, this kernel never reads the last row or column.
        rows, columns = whole_bins(b, box, size, (height - 1, width - 1), inclusive=False)
        y, x = rows.positions(b, "roi_pool_y"), columns.positions(b, "roi_pool_x")
        has_y, has_x = (b.less(b.iota(at.shape[1]), one.lengths(b)) for at, one in ((y, rows), (x, columns)))
        plane = b.reshape(b.add(b.iota(bins), b.mul(image, bins)), (*size, 1, 1))
        positions = b.add(b.mul(b.add(b.mul(plane, height), _as_rows(b, y)), width), b.unsqueeze(x, 1))
        inside = b.unsqueeze(b.logical_and(_as_rows(b, has_y), b.unsqueeze(has_x, 1)), -1)
        sums = b.reduce_sum(b.where(inside, b.gather(pixels, positions, axis=0), 0.0), axes=(2, 3))
        areas = b.cast(b.maximum(bin_areas(b, rows, columns), 1), sums.dtype)
        return b.build("div", b.move_axis(b.reshape(sums, (*size, channels // bins)), -1, 0), areas).result

    return _without_second_result(b, for_each_box(b, boxes, images, pool))


def _as_rows(b: Builder, table: Value) -> Value:
    return b.reshape(table, (table.shape[0], 1, table.shape[1], 1))


@lowers("torchvision::deform_conv2d")
def deform_conv2d(
    b: LoweringBuilder, x: Value, weight: Value, offsets: Value, mask: Value, bias: Value, *settings: int
) -> Value:
    if not all(isinstance(one, int) for one in settings):
        raise Unsupported("its stride, padding, dilation or groups depend on a dynamic size; make that axis static")
    strides, padding, dilations, (groups, offset_groups, has_mask) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    padded = [length + 2 * amount for length, amount in zip(x.shape[2:], padding, strict=True)]
    size = tuple(map(window_count, padded, weight.shape[2:], strides, dilations))
    # The export takes the result's size from the offsets, and leaves these checks to the kernel.
    for given in (offsets, mask) if has_mask else (offsets,):
        _assume_shape(b, given, (x.shape[0], given.shape[1], *size))
    return b.build(
        "deform_conv",
        *(x, weight, offsets, bias, mask if has_mask else None),
        strides=strides,
        padding=padding,
        dilations=dilations,
        groups=groups,
        offset_groups=offset_groups,
    ).result


def _assume_shape(b: LoweringBuilder, x: Value, shape: Shape) -> None:
    for actual, expected in zip(x.shape, shape, strict=True):
        if actual != expected:
            b.assume(actual, "==", expected)
