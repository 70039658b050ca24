"""The functions of torchvision that loop over data, or that assume too much about a dynamic size."""

import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.libraries import replaces
from tracemark.converter.fx.torch_private import statically_known_true

_MOST_SHIFTED_BOXES = {"cpu": 1000}
_MOST_SHIFTED_BOXES_ON_A_GPU = 25_000


@replaces("torchvision.ops.boxes", "batched_nms")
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
@replaces("torchvision._meta_registrations", "meta_nms")
def _any_number_of_indices(boxes: Tensor, *arguments: object) -> Tensor:
    """Give the shape of what `nms` returns. torchvision's own rule asserts that at least two boxes are kept."""
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
