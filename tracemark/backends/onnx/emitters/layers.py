"""Convolution, pooling, resizing, the Fourier transform and the other layers that ONNX has an operator for."""

import math
from collections.abc import Callable

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Shape, dims
from tracemark.ir.matching import producer
from tracemark.ir.ops.products import Ints
from tracemark.passes.target import Quirk

_VOLUME_SAMPLING_OPSET = 20
_DFT_AXIS_INPUT_OPSET = 20
_MOST_UNCENTRED_PIXELS = 2**10


def layer_kernels(opset: int) -> dict[str, Callable[[Op], bool]]:
    """Return, for each composite layer, a test of whether ONNX Runtime's kernel matches eager on an op."""

    def samples_exactly(op: Op) -> bool:
        if op.result.dtype == torch.float64 or (op.result.rank != 4 and opset < _VOLUME_SAMPLING_OPSET):
            return False
        # The kernel cannot reflect within an axis of size 1, and is inexact for a cubic far beyond the border.
        return bool(op["padding"] == "zeros" or (op["padding"] == "border" and op["mode"] != "cubic"))

    def has_recurrent_kernel(op: Op) -> bool:
        is_projected = len(op.operands) == 7
        return op.results[0].dtype != torch.float64 and not is_projected and op.operands[2].type.is_static

    return {
        "instance_norm": lambda op: op.result.dtype != torch.float64,
        "grid_sample": samples_exactly,
        "recurrent": has_recurrent_kernel,
    }


@emits("instance_norm")
def instance_norm(w: NodeWriter, op: Op, x: str, weight: str, bias: str, *, epsilon: float) -> str:
    """Emit InstanceNormalization, taking a rough mean off a large image first."""
    # The kernel's own mean drifts, which shows where it dwarfs the spread.
    if Quirk.SERIAL_SUMS in w.quirks and not dims.at_most(dims.product(op.result.shape[2:]), _MOST_UNCENTRED_PIXELS):
        x = w.node("Sub", x, w.node("ReduceMean", x, w.ints(range(2, op.result.rank))))

    def normalize(inner: NodeWriter) -> str:
        return inner.node("InstanceNormalization", x, weight, bias, epsilon=epsilon)

    if Quirk.FATAL_EMPTY_INPUTS not in w.quirks or isinstance(dims.product(op.result.shape[2:]), int):
        return normalize(w)
    is_empty = w.node("Equal", w.node("Size", x), w.scalar(0))
    return w.either(is_empty, op.result.type, lambda inner: inner.node("Identity", x), normalize)


@emits("grid_sample")
def grid_sample(w: NodeWriter, op: Op, x: str, grid: str, *, mode: str, padding: str, align_corners: bool) -> str:
    if padding == "border":
        # The kernel finds its weights before it clamps, and far from the image they lose all precision.
        grid = w.node("Clip", grid, w.scalar(-1.0, op.result.dtype), w.scalar(1.0, op.result.dtype))
    name = f"bi{mode}" if w.opset < _VOLUME_SAMPLING_OPSET and mode != "nearest" else mode
    return w.node("GridSample", x, grid, mode=name, padding_mode=padding, align_corners=int(align_corners))


def _kernel_shape(op: Op) -> Shape | None:
    weight = op.operands[1].type
    return weight.shape[2:] if weight.is_static else None


@emits("conv")
def conv(
    w: NodeWriter, op: Op, *operands: str, strides: Ints, before: Ints, after: Ints, dilations: Ints, groups: int
) -> str:
    kernel, pads = _kernel_shape(op), before + after
    return w.node("Conv", *operands, kernel_shape=kernel, strides=strides, pads=pads, dilations=dilations, group=groups)


@emits("conv_transpose")
def conv_transpose(
    w: NodeWriter, op: Op, *operands: str, strides: Ints, padding: Ints, dilations: Ints, extra: Ints, groups: int
) -> str:
    return w.node(
        "ConvTranspose",
        *operands,
        kernel_shape=_kernel_shape(op),
        strides=strides,
        pads=padding + padding,
        dilations=dilations,
        output_padding=extra,
        group=groups,
    )


@emits("max_pool")
def max_pool(w: NodeWriter, op: Op, x: str, *, kernel: Ints, strides: Ints, before: Ints, after: Ints) -> str:
    """Emit MaxPool, and an average that restores the NaN and -inf which ONNX Runtime's kernel can make finite."""
    dtype = op.result.dtype

    def pool(op_type: str, operand: str) -> str:
        return w.node(op_type, operand, kernel_shape=kernel, strides=strides, pads=before + after)

    peaks = pool("MaxPool", x)
    if Quirk.HIDDEN_NANS not in w.quirks:
        return peaks
    if producer(op.operands[0], "relu"):
        # Nothing is negative, so this adds 0 or NaN, with ops that stay in the convolutions' blocked layout.
        return w.node("Add", peaks, w.node("HardSigmoid", pool("AveragePool", x), alpha=-1.0, beta=0.0))
    # This is NaN for NaN, 0 for -inf and huge for all else, and so is its average over a window.
    lifted = w.node("Add", w.node("Mul", x, w.scalar(0.5, dtype)), w.scalar(torch.finfo(dtype).max, dtype))
    witness = pool("AveragePool", w.node("Relu", lifted))
    ceiling = w.node("Mul", w.node("Sub", witness, w.scalar(2**-10, dtype)), w.scalar(math.inf, dtype))
    return w.node("Min", peaks, ceiling)


@emits("avg_pool")
def avg_pool(
    w: NodeWriter, op: Op, x: str, *, kernel: Ints, strides: Ints, before: Ints, after: Ints, count_padding: bool
) -> str:
    pads = before + after
    return w.node(
        "AveragePool", x, kernel_shape=kernel, strides=strides, pads=pads, count_include_pad=int(count_padding)
    )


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

    changes = [
        new - old
        for old, new, quotient in zip(given[2:], sizes, quotients, strict=True)
        if old != 1 and not dims.differ(old, new) and not (isinstance(quotient, int) and quotient > 1)
    ]
    is_one_line = sum(old != 1 for old in given[2:]) <= 1
    if Quirk.BLENDED_AXES not in w.quirks or mode != "linear" or is_one_line or not changes:
        return at_once(w)
    if 0 in changes:
        return axis_by_axis(w)
    keeps_an_axis = w.shared("Equal", w.scalar(dims.product(changes)), w.scalar(0))
    return w.either(keeps_an_axis, op.result.type, axis_by_axis, at_once)


@emits("repeat_pixels")
def repeat_pixels(w: NodeWriter, op: Op, x: str, *, factors: Ints) -> str:
    scales = _scales(w, factors)
    return w.node("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@emits("dft")
def dft(w: NodeWriter, op: Op, x: str, *, axis: int, onesided: bool) -> str:
    if w.opset < _DFT_AXIS_INPUT_OPSET:
        return w.node("DFT", x, axis=axis, onesided=int(onesided))
    return w.node("DFT", x, "", w.scalar(axis), onesided=int(onesided))
