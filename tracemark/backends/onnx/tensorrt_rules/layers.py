"""Ops that TensorRT has for most shapes and attributes, put in terms of those."""

from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.types import replaced

RULES = Rules()


@RULES.on("softmax", "log_softmax", "argmax", "argmin")
def add_batch_axis(b: Builder, op: Op) -> Value | None:
    (x,) = op.operands
    return None if x.rank > 1 else b.reshape(b.build(op.kind, b.unsqueeze(x, 0), axis=1).result, op.result.shape)


@RULES.on("conv_transpose")
def dilate_kernel(b: Builder, op: Op) -> Value | None:
    """TensorRT takes a stride or a dilation, but not both. A dilated kernel is a larger one with zeros between."""
    x, weight, *bias = op.operands
    if max(op["strides"]) == 1 or max(op["dilations"]) == 1:
        return None
    for axis, dilation in enumerate(op["dilations"], 2):
        size, unpadded = weight.shape[axis], (0,) * (weight.rank + 1)
        spaced = b.pad(
            b.unsqueeze(weight, axis + 1), 0, before=unpadded, after=replaced(unpadded, axis + 1, dilation - 1)
        )
        joined = b.reshape(spaced, replaced(weight.shape, axis, size * dilation))
        weight = b.slice(joined, axis, 0, (size - 1) * dilation + 1)
    return b.build(op.kind, x, weight, *bias, **{**op.attributes, "dilations": (1,) * len(op["dilations"])}).result


@RULES.on("scatter_elements")
def scatter_by_coordinates(b: Builder, op: Op) -> Value | None:
    """TensorRT wants no more indices along the axis than it has positions, though indices may repeat."""
    (x, indices, updates), axis = op.operands, op["axis"]
    if op["reduction"] != "none" or dims.at_most(indices.shape[axis], x.shape[axis]):
        return None
    positions = (indices if one == axis else b.iota(size, one, x.rank) for one, size in enumerate(indices.shape))
    coordinates = b.concat([b.unsqueeze(b.expand(one, indices.shape), -1) for one in positions], -1)
    return b.build("scatter_nd", x, coordinates, updates).result
