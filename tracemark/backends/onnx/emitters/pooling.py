"""Pooling."""

import math

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.matching import producer
from tracemark.ir.ops.convolution import Ints
from tracemark.passes.target import Quirk


@emits("max_pool")
def max_pool(w: NodeWriter, op: Op, x: str, *, kernel: Ints, strides: Ints, before: Ints, after: Ints) -> str:
    """ONNX Runtime's kernel can skip a NaN, and turn -inf into the lowest finite number. An average shows both."""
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
