from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.ops.convolution import Ints


@emits("max_pool")
def max_pool(
    w: NodeWriter, op: Op, x: str, *, kernel: Ints, strides: Ints, before: Ints, after: Ints, dilations: Ints
) -> str:
    return w.node("MaxPool", x, kernel_shape=kernel, strides=strides, pads=before + after, dilations=dilations)
