"""Moves constant factors into the layer beside them."""

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.matching import either_order, single_use_producer, split_number
from tracemark.passes.fusion.attention import is_kernel_scale

RULES = Rules()


@RULES.on("mul")
def fold_into_linear(b: Builder, op: Op) -> Value | None:
    """Move a constant factor on a linear layer's outputs into its weight and bias.

    This is done only in float32, since a layer scale can be small enough to flush 16-bit weights to zero.

    Before:
        hidden = linear(x, w)
        y = mul(hidden, gain)
    After, once `fold_weights` has made a constant of `w * gain`:
        y = linear(x, scaled)
    """
    for product, factor in either_order(op):
        layer = single_use_producer(product, "linear")
        if not layer or product.dtype != torch.float32 or factor.shape != product.shape[-1:]:
            continue
        x, weight, *bias = layer.operands
        if not all(one.constant for one in (weight, *bias)) or len(weight.users) > 1:
            continue
        # Infinite weights of both signs would sum to NaN.
        if not (factor.constant and factor.constant.tensor().isfinite().all()):
            continue
        return b.build("linear", x, b.mul(weight, b.unsqueeze(factor, 1)), *(b.mul(one, factor) for one in bias)).result
    return None


@RULES.on("attention")
def fold_into_attention(b: Builder, op: Op) -> Value | None:
    """`attention(q * factor, k, v, scale) -> attention(q, k, v, scale * factor)`."""
    moves, q = [], op.operands[0]
    while move := single_use_producer(q, "reshape", "transpose"):
        moves.append(move)
        q = move.operands[0]
    scaled = split_number(single_use_producer(q, "mul")) if q.dtype == torch.float32 else None
    if not scaled or not is_kernel_scale(scale := op["scale"] * scaled[1]):
        return None
    q = scaled[0]
    for move in reversed(moves):
        q = b.build(move.kind, q, **move.attributes).result
    return b.build("attention", q, *op.operands[1:], **{**op.attributes, "scale": scale}).result
