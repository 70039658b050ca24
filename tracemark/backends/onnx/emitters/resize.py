"""Resizing of images."""

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Shape, dims
from tracemark.ir.ops.convolution import Ints


def _scales(w: NodeWriter, factors: Ints) -> str:
    return w.constant(torch.tensor((1, 1, *factors), dtype=torch.float32, device="cpu"))


@emits("resize")
def resize(w: NodeWriter, op: Op, x: str, *, sizes: Shape, mode: str, align_corners: bool) -> str:
    quotients = map(dims.exact_quotient, sizes, op.operands[0].shape[2:])
    factors = tuple(quotient for quotient in quotients if isinstance(quotient, int))
    target = [_scales(w, factors)] if len(factors) == len(sizes) else ["", w.ints(op.result.shape)]
    coordinates = "align_corners" if align_corners else "half_pixel"
    return w.node("Resize", x, "", *target, mode=mode, coordinate_transformation_mode=coordinates)


@emits("repeat_pixels")
def repeat_pixels(w: NodeWriter, op: Op, x: str, *, factors: Ints) -> str:
    scales = _scales(w, factors)
    return w.node("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
