from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.ops.convolution import Ints


@emits("conv")
def conv(
    w: NodeWriter, op: Op, *operands: str, strides: Ints, before: Ints, after: Ints, dilations: Ints, groups: int
) -> str:
    weight = op.operands[1].type
    kernel = weight.shape[2:] if weight.is_static else None
    pads = before + after
    return w.node("Conv", *operands, kernel_shape=kernel, strides=strides, pads=pads, dilations=dilations, group=groups)
