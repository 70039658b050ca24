"""Convolutions."""

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Shape
from tracemark.ir.ops.convolution import Ints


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
