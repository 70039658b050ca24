"""The functions of torchvision that loop over data, or that assume too much about a dynamic size."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.table import patches
from tracemark.converter.capture.tracing.assumptions import Assumptions
from tracemark.converter.fx.torch_private import statically_known_true
from tracemark.converter.shapes.input_sizes import example_size
from tracemark.errors import UsageError

_MOST_SHIFTED_BOXES = {"cpu": 1000}
_MOST_SHIFTED_BOXES_ON_A_GPU = 25_000


@patches("torchvision.ops.boxes", "batched_nms")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Take both of torchvision's ways without a branch, since they round differently.

    It moves the classes of a few boxes apart, and then treats them as one. With more boxes, it takes a class at a time.
    """
    most = _MOST_SHIFTED_BOXES.get(boxes.device.type, _MOST_SHIFTED_BOXES_ON_A_GPU)
    farthest = torch.cat([boxes.flatten(), boxes.new_full([1], -torch.inf)]).max()
    shifted = boxes + (idxs.to(boxes) * (farthest + 1))[:, None]
    kept: Tensor
    if statically_known_true(boxes.shape[0] <= most):
        kept = torch.ops.torchvision.nms(shifted, scores, iou_threshold)
    else:
        are_few = idxs.new_full([], boxes.shape[0], dtype=torch.int64) <= most
        kept = _nms_by_class(shifted.where(are_few, boxes), scores, idxs.masked_fill(are_few, 0), iou_threshold)
    return kept


@torch.library.custom_op("tracemark::nms_by_class", mutates_args=())
def _nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    """Return what `nms` keeps of each class, by falling score. No operator of torch can do that without a loop."""
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for label in classes.unique():
        members = (classes == label).nonzero().flatten()
        is_kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


@_nms_by_class.register_fake
@patches("torchvision._meta_registrations", "meta_nms")
def _any_number_of_indices(boxes: Tensor, *arguments: object) -> Tensor:
    """Give the shape of what `nms` returns. torchvision's own rule asserts that at least two boxes are kept."""
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@patches("torchvision.ops.poolers", "_infer_scale")
def _infer_scale(feature: Tensor, original_size: Sequence[int]) -> float:
    """Use the example's sizes. `MultiScaleRoIAlign` keeps the scales that its first call finds, for all later calls."""
    height, original_height = _in_example(feature.shape[-2]), _in_example(original_size[0])
    if height is None or original_height is None:
        raise UsageError("MultiScaleRoIAlign finds its scales in its first call; call the model once before converting")
    return 2.0 ** round(math.log2(height / original_height))


def _in_example(size: int | torch.SymInt) -> int | None:
    if isinstance(size, torch.SymInt) and isinstance(size.node.shape_env, Assumptions):
        return size.node.shape_env.example_size(size)
    return example_size(size)


@patches("torchvision.models.detection.roi_heads", "paste_masks_in_image")
def paste_masks_in_image(masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1) -> Tensor:
    """Resize all masks to their boxes at once, as a product with one matrix for the rows and one for the columns."""
    padded = torch.nn.functional.pad(masks[:, :1], [padding] * 4)
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5
    halves = halves * (padded.shape[-1] / masks.shape[-1])
    first, last = (centres - halves).long(), (centres + halves).long()
    rows = _resizing(first[:, 1], last[:, 1], img_shape[0], padded.shape[2], masks.dtype)
    columns = _resizing(first[:, 0], last[:, 0], img_shape[1], padded.shape[3], masks.dtype)
    return rows @ (padded @ columns.transpose(2, 3))


def _resizing(first: Tensor, last: Tensor, length: int, old: int, dtype: torch.dtype) -> Tensor:
    """Return `[boxes, 1, length, old]` weights that stretch `old` pixels linearly from `first` to `last`."""
    spans = (last - first + 1)[:, None, None, None]
    positions = torch.arange(length, device=first.device)[:, None] - first[:, None, None, None]
    sources = ((positions + 0.5) * (torch.full_like(spans, old) / spans) - 0.5).clamp(0, old - 1)
    weights = (1 - (sources - torch.arange(old, device=first.device)).abs()).relu()
    return torch.where((positions >= 0) & (positions < spans), weights, 0).to(dtype)
