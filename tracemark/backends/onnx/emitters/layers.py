"""Convolution, pooling, the Fourier transform and the other layers that ONNX has an operator for."""

import math
from collections.abc import Callable

import torch

from tracemark.backends.onnx.extremes import may_be_negative, may_hold_minus_infinity, may_hold_nan
from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Shape, dims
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
    """Emit MaxPool, and a correction for the NaN and -inf which ONNX Runtime's kernel can make finite.

    The correction is exactly 0 or 1 for any other window, whatever an engine fuses, reorders or narrows.
    """
    (source,), dtype = op.operands, op.result.dtype

    def pool(op_type: str, operand: str) -> str:
        return w.node(op_type, operand, kernel_shape=kernel, strides=strides, pads=before + after)

    def number_or_nan(number: float) -> str:
        return w.node("Clip", x, w.scalar(number, dtype), w.scalar(number, dtype))

    peaks = pool("MaxPool", x)
    if Quirk.HIDDEN_NANS not in w.quirks:
        return peaks
    is_rectified = all(isinstance(user, Op) and user.kind == "relu" for user in op.result.users)
    if may_hold_minus_infinity(source) and not is_rectified:
        # The divisor is NaN for a window with a NaN, and 0 for one of -inf alone, whose peak is negative.
        counts = w.cast(w.node("Greater", x, w.scalar(-math.inf, dtype)), dtype)
        return w.node("Div", peaks, w.node("Ceil", pool("AveragePool", w.node("Mul", counts, number_or_nan(0.5)))))
    if not may_hold_nan(source):
        return peaks
    if may_be_negative(source):
        return w.node("Add", peaks, pool("AveragePool", number_or_nan(0.0)))
    # These ops stay in the blocked layout of ONNX Runtime's convolutions. OpenVINO needs the slope to be positive.
    return w.node("Mul", peaks, w.node("HardSigmoid", pool("AveragePool", x), alpha=1.0, beta=1.0))


@emits("avg_pool")
def avg_pool(
    w: NodeWriter, op: Op, x: str, *, kernel: Ints, strides: Ints, before: Ints, after: Ints, count_padding: bool
) -> str:
    pads = before + after
    return w.node(
        "AveragePool", x, kernel_shape=kernel, strides=strides, pads=pads, count_include_pad=int(count_padding)
    )


@emits("dft")
def dft(w: NodeWriter, op: Op, x: str, *, axis: int, onesided: bool) -> str:
    """Emit DFT along axis 1, between two reshapes.

    OpenVINO takes that axis whichever is given, and leaves an extra axis of size 1 in a one-sided result.
    """
    shape = op.operands[0].shape
    if axis != 1:
        x = w.node("Reshape", x, w.ints((dims.product(shape[:axis]), *shape[axis:])), allowzero=1)
    if w.opset < _DFT_AXIS_INPUT_OPSET:
        spectra = w.node("DFT", x, axis=1, onesided=int(onesided))
    else:
        spectra = w.node("DFT", x, "", w.scalar(1), onesided=int(onesided))
    return w.node("Reshape", spectra, w.ints(op.result.shape), allowzero=1)
