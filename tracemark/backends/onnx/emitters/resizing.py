"""The ops that ONNX writes as Resize."""

from collections.abc import Callable
from functools import partial, reduce

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Shape, dims
from tracemark.ir.ops.products import Ints
from tracemark.passes.target import Quirk

_SYMMETRIC_OPSET = 19


def resizing_kernels(opset: int, *, for_any_engine: bool) -> dict[str, Callable[[Op], bool]]:
    """Return a test of whether Resize serves for an antialiased resize.

    Only some engines have that kernel. With fixed sizes the decomposition is short, and runs in them all.
    """

    def has_kernel(op: Op) -> bool:
        (x,) = op.operands
        if for_any_engine and all(isinstance(size, int) for size in (*x.shape[2:], *op["sizes"])):
            return False
        return opset >= _SYMMETRIC_OPSET and x.dtype == torch.float32 and op["mode"] != "lanczos"

    return {"antialiased_resize": has_kernel}


def _scales(w: NodeWriter, factors: Ints) -> str:
    return w.constant(torch.tensor((1, 1, *factors), dtype=torch.float32, device="cpu"))


@emits("resize")
def resize(w: NodeWriter, op: Op, x: str, *, sizes: Shape, mode: str, align_corners: bool) -> str:
    given = op.operands[0].shape
    form = {"mode": mode, "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
    quotients = list(map(dims.exact_quotient, sizes, given[2:]))

    def at_once(inner: NodeWriter) -> str:
        factors = tuple(quotient for quotient in quotients if isinstance(quotient, int))
        target = [_scales(inner, factors)] if len(factors) == len(sizes) else ["", inner.ints(op.result.shape)]
        return inner.node("Resize", x, "", *target, **form)

    def axis_by_axis(inner: NodeWriter) -> str:
        """Resize the last axis alone and move it before the other spatial axes, once for each of them."""
        result, images, spatial = x, given[0] * given[1], list(given[2:])
        for new in reversed(sizes):
            old, others = spatial.pop(), dims.product(spatial)
            lines = inner.node("Reshape", result, inner.ints((images * others, 1, 1, old)), allowzero=1)
            lines = inner.node("Resize", lines, "", "", inner.ints((images * others, 1, 1, new)), **form)
            lines = inner.node("Reshape", lines, inner.ints((images, others, new)), allowzero=1)
            result = inner.node("Transpose", lines, perm=(0, 2, 1))
            spatial.insert(0, new)
        return inner.node("Reshape", result, inner.ints(op.result.shape), allowzero=1)

    may_be_kept = [
        (old, new)
        for old, new, quotient in zip(given[2:], sizes, quotients, strict=True)
        if old != 1 and not dims.differ(old, new) and not (isinstance(quotient, int) and quotient > 1)
    ]
    is_one_line = sum(old != 1 for old in given[2:]) <= 1
    if Quirk.BLENDED_AXES not in w.quirks or mode != "linear" or is_one_line or not may_be_kept:
        return at_once(w)
    if any(old == new for old, new in may_be_kept):
        return axis_by_axis(w)
    tests = (w.shared("Equal", w.ints([old]), w.ints([new])) for old, new in may_be_kept)
    keeps_an_axis = w.shared("Squeeze", reduce(partial(w.shared, "Or"), tests), w.ints([0]))
    return w.either(keeps_an_axis, op.result.type, axis_by_axis, at_once)


@emits("antialiased_resize")
def antialiased_resize(w: NodeWriter, op: Op, x: str, *, sizes: Shape, mode: str) -> str:
    # Given sizes, this mode equals half_pixel. OpenVINO refuses it, and would otherwise silently ignore `antialias`.
    form = {"mode": mode, "coordinate_transformation_mode": "half_pixel_symmetric"}
    slope = -0.5 if mode == "cubic" else None
    return w.node(
        "Resize", x, "", "", w.ints(sizes), axes=(2, 3), antialias=1, exclude_outside=1, cubic_coeff_a=slope, **form
    )


@emits("repeat_pixels")
def repeat_pixels(w: NodeWriter, op: Op, x: str, *, factors: Ints) -> str:
    scales = _scales(w, factors)
    # OpenCV has no default for the mode.
    form = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    return w.node("Resize", x, "", scales, **form)
