"""Folds a batch norm into the weights of the convolution or linear layer before it."""

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.matching import private_producer
from tracemark.ir.ops.normalization import BatchNorm

RULES = Rules()


@RULES.on("batch_norm")
def fold_into_weights(b: Builder, op: Op) -> Value | None:
    x, *parameters = op.operands
    layer = private_producer(x, "conv", *(["linear"] if x.rank == 2 else []))
    if not layer or not all(operand.constant for operand in (*parameters, *layer.operands[1:])):
        return None
    given, weight, *bias = layer.operands
    scale, shift = BatchNorm.scale_and_shift(b, *parameters, epsilon=op["epsilon"])
    scaled = b.mul(b.cast(weight, scale.dtype), b.reshape(scale, scale.shape + (1,) * (weight.rank - 1)))
    if bias:
        shift = b.add(b.mul(b.cast(bias[0], scale.dtype), scale), shift)
    return b.build(layer.kind, given, b.cast(scaled, x.dtype), b.cast(shift, x.dtype), **layer.attributes).result
