"""Stands in for torchvision where that is not installed: its operators, with the same schemas, as plain loops.

`make detection` compares these with the real ones.
"""

import math
from itertools import product

import numpy as np
import torch

SCHEMAS = {
    "nms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "roi_align": "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
    "int sampling_ratio, bool aligned) -> Tensor",
    "roi_pool": "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width) "
    "-> (Tensor, Tensor)",
    "ps_roi_align": "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
    "int sampling_ratio) -> (Tensor, Tensor)",
    "ps_roi_pool": "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width) "
    "-> (Tensor, Tensor)",
    "deform_conv2d": "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, "
    "SymInt offset_groups, bool use_mask) -> Tensor",
}


def define_operators():
    for name, schema in SCHEMAS.items():
        torch.library.define(f"torchvision::{name}", schema)
        torch.library.impl(f"torchvision::{name}", "cpu", np.errstate(all="ignore")(globals()[name]))
        torch.library.register_fake(f"torchvision::{name}", FAKES[name])


def nms(boxes, scores, threshold):
    corners, kept = boxes.numpy(), []
    areas = (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])
    for index in scores.argsort(descending=True, stable=True).tolist():
        box, others = corners[index], corners[kept]
        shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
        if not ((shared / (areas[kept] + areas[index] - shared)).astype(np.float64) > threshold).any():
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64)


def batched_nms(boxes, scores, idxs, iou_threshold):
    if not len(boxes):
        return idxs.new_empty(0, dtype=torch.int64)
    if len(boxes) <= 1000:
        return torch.ops.torchvision.nms(boxes + idxs.to(boxes)[:, None] * (boxes.max() + 1), scores, iou_threshold)
    classes = [(idxs == label).nonzero()[:, 0] for label in set(idxs.tolist())]
    kept = torch.cat([one[torch.ops.torchvision.nms(boxes[one], scores[one], iou_threshold)] for one in classes])
    kept = kept.sort().values
    return kept[scores[kept].argsort(descending=True, stable=True)]


def _each_bin(x, rois, scale, size, pool, is_position_sensitive=False):
    """Fill the result with `pool(channels, (y1, y2, bin, bins), (x1, x2, bin, bins))`."""
    bins = math.prod(size) if is_position_sensitive else 1
    result = np.zeros((len(rois), x.shape[1] // bins, *size), x.numpy().dtype)
    for (k, roi), i, j in product(enumerate(rois.numpy()), *map(range, size)):
        x1, y1, x2, y2 = roi[1:] * scale
        channels = x.numpy()[int(roi[0]), (i * size[1] + j) % bins :: bins]
        result[k, :, i, j] = pool(channels, (y1, y2, i, size[0]), (x1, x2, j, size[1]))
    return torch.from_numpy(result)


def _sampled(channels, axes, samples, aligned):
    """Return the sum of the samples of a bin, and the number that eager divides it by."""
    points, count = [], 1
    for first, last, index, bins in axes:
        pitch = ((last - 0.5) - (first - 0.5) if aligned else max(last - first, 1)) / bins
        grid = samples if samples > 0 else math.ceil(pitch)
        points.append([first - 0.5 * aligned + index * pitch + (n + 0.5) * pitch / grid for n in range(grid)])
        count *= grid
    total, (height, width) = np.zeros_like(channels[:, 0, 0]), channels.shape[1:]
    for y, x in product(*points):
        if -1 <= y <= height and -1 <= x <= width:
            y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
            for (row, first), (column, second) in product(_around(y), _around(x)):
                total += first * second * channels[:, min(row, height - 1), min(column, width - 1)]
    return total, count


def _around(point):
    low = math.floor(point)
    return (low, 1 - (point - low)), (low + 1, point - low)


def roi_align(x, rois, scale, height, width, samples, aligned):
    def pool(channels, *axes):
        total, count = _sampled(channels, axes, samples, aligned)
        if count < 0:
            raise RuntimeError("a box is inverted along one axis")
        return total / max(count, 1)

    return _each_bin(x, rois, scale, (height, width), pool)


def ps_roi_align(x, rois, scale, height, width, samples):
    def pool(channels, *axes):
        return np.divide(*_sampled(channels, axes, samples, True))

    return _with_second_result(_each_bin(x, rois, scale, (height, width), pool, True))


def _pixels(first, last, index, bins, extra):
    start, end = (int(math.copysign(math.floor(abs(float(one)) + 0.5), one)) for one in (first, last))
    pitch = type(first)(max(end - start + extra, 1)) / bins
    return slice(max(start + math.floor(index * pitch), 0), max(start + math.ceil((index + 1) * pitch), 0))


def roi_pool(x, rois, scale, *size):
    def pool(channels, rows, columns):
        window = channels[:, _pixels(*rows, 1), _pixels(*columns, 1)]
        return np.fmax.reduce(window, (1, 2), initial=np.finfo(np.float32).min) if window.size else 0

    return _with_second_result(_each_bin(x, rois, scale, size, pool))


def ps_roi_pool(x, rois, scale, *size):
    def pool(channels, rows, columns):
        window = channels[:, :-1, :-1][:, _pixels(*rows, 0), _pixels(*columns, 0)]
        return window.mean((1, 2)) if window.size else 0

    return _with_second_result(_each_bin(x, rois, scale, size, pool, True))


def _with_second_result(pooled):
    """Only the backward pass reads it."""
    return pooled, torch.zeros_like(pooled, dtype=torch.int32)


def deform_conv2d(x, weight, offset, mask, bias, *settings):
    stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x, groups, offset_groups, use_mask = settings
    (batch, channels, height, width), kernel, size = x.shape, weight.shape[2:], offset.shape[2:]
    parts = x.numpy().reshape(batch, offset_groups, channels // offset_groups, height, width)
    shifts = offset.numpy().reshape(batch, offset_groups, *kernel, 2, *size)
    samples = np.zeros((*parts.shape[:3], *kernel, *size), parts.dtype)
    for n, group, p, q, i, j in np.ndindex(batch, offset_groups, *kernel, *size):
        down = i * stride_y - pad_y + p * dilation_y + shifts[n, group, p, q, 0, i, j]
        across = j * stride_x - pad_x + q * dilation_x + shifts[n, group, p, q, 1, i, j]
        if -1 < down < height and -1 < across < width:
            for (row, first), (column, second) in product(_around(down), _around(across)):
                if 0 <= row < height and 0 <= column < width:
                    samples[n, group, :, p, q, i, j] += first * second * parts[n, group, :, row, column]
    samples = torch.from_numpy(samples)
    if use_mask:
        samples = samples * mask.reshape(batch, offset_groups, 1, *kernel, *size)
    samples = samples.reshape(batch, groups, weight[0].numel(), *size)
    sums = torch.einsum("ngkij,gok->ngoij", samples, weight.reshape(groups, -1, weight[0].numel()))
    return sums.flatten(1, 2) + bias[:, None, None]


def meta_nms(boxes, scores, threshold):
    """Like torchvision's, it has the export assert that two boxes are kept."""
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64)


def _pooled(x, rois, scale, height, width, *settings):
    return x.new_empty(rois.shape[0], x.shape[1], height, width)


def _position_sensitive(x, rois, scale, height, width, *settings):
    return _with_second_result(x.new_empty(rois.shape[0], x.shape[1] // (height * width), height, width))


FAKES = {
    "nms": meta_nms,
    "roi_align": _pooled,
    "roi_pool": lambda *arguments: _with_second_result(_pooled(*arguments)),
    "ps_roi_align": _position_sensitive,
    "ps_roi_pool": _position_sensitive,
    "deform_conv2d": lambda x, weight, offset, *rest: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
}
