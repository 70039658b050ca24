"""The ops of object detectors, as ONNX's own operators."""

from collections.abc import Callable

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.ops.detection import POOLING_FLOOR
from tracemark.ir.ops.products import Ints

DEFORM_CONV_OPSET = 19
_LAST_ROI_OPSET = 21
"""Opset 22 has new versions of RoiAlign and MaxRoiPool, for which ONNX Runtime has no kernels."""


def detection_kernels(opset: int) -> dict[str, Callable[[Op], bool]]:
    """Return, for each op, a test of whether ONNX Runtime has a kernel that matches eager on it."""

    def has_roi_kernel(op: Op) -> bool:
        return opset <= _LAST_ROI_OPSET and all(isinstance(bins, int) for bins in op["size"])

    return {
        "nms": lambda op: op.operands[0].dtype == torch.float32 and 0 <= op["threshold"] <= 1,
        "roi_align": has_roi_kernel,
        "roi_pool": lambda op: has_roi_kernel(op) and op.result.dtype == torch.float32,
        "deform_conv": lambda op: opset >= DEFORM_CONV_OPSET,
    }


@emits("nms")
def nms(w: NodeWriter, op: Op, boxes: str, classes: str = "", *, threshold: float) -> str:
    """Emit NonMaxSuppression, with scores that fall from 0 so that it has no tie to break."""
    count, zero = op.result.shape[0], w.scalar(0.0, torch.float32)
    # ONNX turns an inverted box round. In eager it overlaps nothing, like an empty one.
    start, end = (w.node("Slice", boxes, w.ints([first]), w.ints([first + 2]), w.ints([1])) for first in (0, 2))
    is_upright = w.node("And", *(w.node("Gather", w.node("Less", start, end), w.ints([i]), axis=1) for i in (0, 1)))
    boxes = w.node("Unsqueeze", w.node("Where", is_upright, boxes, zero), w.ints([0]))

    scores = w.cast(w.node("Range", w.scalar(0), w.scalar(-count), w.scalar(-1)), torch.float32)
    scores, least_score = w.node("Unsqueeze", scores, w.ints([0, 1])), []
    if classes:
        # ONNX wants a score for each box in each class, and leaves out those that are not above the least.
        last = w.node("ReduceMax", w.node("Concat", classes, w.ints([0]), axis=0), keepdims=0)
        every = w.node("Range", w.scalar(0), w.node("Add", last, w.scalar(1)), w.scalar(1))
        least_score = [w.constant(torch.tensor([torch.finfo(torch.float32).min], dtype=torch.float32, device="cpu"))]
        is_member = w.node("Equal", w.node("Unsqueeze", every, w.ints([1])), classes)
        scores = w.node("Where", is_member, scores, w.scalar(-torch.inf, torch.float32))
    overlap = w.constant(torch.tensor([threshold], dtype=torch.float32, device="cpu"))
    chosen = w.node("NonMaxSuppression", boxes, scores, w.ints([count]), overlap, *least_score)

    positions = w.node("Gather", chosen, w.scalar(2), axis=1)
    nothing = w.node("Expand", w.scalar(False, torch.bool), w.ints([count]))
    marks = w.node("Expand", w.scalar(True, torch.bool), w.node("Shape", positions))
    return w.node("ScatterElements", nothing, positions, marks)


@emits("roi_align")
def roi_align(w: NodeWriter, op: Op, *operands: str, size: Ints, samples: int, aligned: bool) -> str:
    return w.node(
        "RoiAlign",
        *operands,
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=samples,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


@emits("roi_pool")
def roi_pool(w: NodeWriter, op: Op, x: str, boxes: str, images: str, *, size: Ints) -> str:
    # The kernel can give NaN or -inf, where eager passes over both.
    floor = w.scalar(POOLING_FLOOR, torch.float32)
    numbers = w.node("Where", w.node("Less", floor, x), x, floor)
    regions = w.node("Concat", w.node("Unsqueeze", w.cast(images, torch.float32), w.ints([1])), boxes, axis=1)
    return w.node("MaxRoiPool", numbers, regions, pooled_shape=size)


@emits("deform_conv")
def deform_conv(
    w: NodeWriter,
    op: Op,
    *operands: str,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    groups: int,
    offset_groups: int,
) -> str:
    return w.node(
        "DeformConv",
        *operands,
        strides=strides,
        pads=padding + padding,
        dilations=dilations,
        group=groups,
        offset_group=offset_groups,
    )
