"""Recognises attention written by hand, and takes needless copies out of any attention's operands."""

import math

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.matching import either_order, private_producer, producer, split_number, uniform
from tracemark.ir.types import is_half, replaced

RULES = Rules()


def _softmax_input(weights: Value) -> Value | None:
    """Looks through the float32 round trip that 16-bit models put around a softmax, as fused attention makes it too."""
    narrowing = private_producer(weights, "cast") if is_half(weights.dtype) else None
    softmax = private_producer(narrowing.operands[0] if narrowing else weights, "softmax")
    if not softmax or softmax["axis"] != weights.rank - 1:
        return None
    widening = private_producer(softmax.operands[0], "cast") if narrowing else None
    scores = widening.operands[0] if widening else softmax.operands[0]
    return scores if scores.dtype == weights.dtype else None


def _scaled_product(scores: Value) -> tuple[Op, float] | None:
    scale = 1.0
    if scaled := split_number(private_producer(scores, "mul")):
        scores, scale = scaled
    elif (quotient := private_producer(scores, "div")) and isinstance(divisor := uniform(quotient.operands[1]), float):
        scores, scale = quotient.operands[0], 1 / divisor if divisor else math.inf
    product = private_producer(scores, "matmul")
    return (product, scale) if product and 0 < scale < math.inf else None


def _readings(b: Builder, scores: Value) -> list[tuple[Value, Value | None]]:
    """The ways to see `scores` as raw scores and a mask."""
    if added := private_producer(scores, "add"):
        return list(either_order(added))
    if choice := private_producer(scores, "where"):
        condition, kept, otherwise = choice.operands
        if uniform(otherwise) == -math.inf:
            return [(kept, condition)]
        if uniform(kept) == -math.inf:
            return [(otherwise, b.logical_not(condition))]
    return [(scores, None)]


@RULES.on("matmul")
def recognize_attention(b: Builder, op: Op) -> Value | None:
    weights, v = op.operands
    scores = _softmax_input(weights) if weights.rank <= 4 else None
    for raw, mask in _readings(b, scores) if scores else ():
        if not (found := _scaled_product(raw)) or found[0].result.shape != weights.shape:
            continue
        (q, turned_k), scale = found[0].operands, found[1]
        if q.shape[:-2] == turned_k.shape[:-2] == v.shape[:-2]:
            operands = [b.with_rank(one, 4) for one in (q, b.swap_axes(turned_k, -1, -2), v, mask) if one]
            fused = b.attention(*operands, scale=scale, causal=False, zero_blind_rows=False)
            return b.reshape(fused, op.result.shape)
    return None


@RULES.on("attention")
def shrink_mask(b: Builder, op: Op) -> Value | None:
    q, k, v, *masks = op.operands
    for mask in masks:
        if uniform(mask) == (True if mask.dtype == torch.bool else 0):
            return b.build("attention", q, k, v, **op.attributes).result
        if expanded := producer(mask, "expand"):
            return b.build("attention", q, k, v, b.with_rank(expanded.operands[0], 4), **op.attributes).result
    return None


def _before_repeating_heads(b: Builder, heads: Value) -> Value | None:
    """`x` when `heads` is `x[:, :, None].expand(...).flatten(1, 2)`."""
    merge = producer(heads, "reshape")
    repeat = merge and producer(merge.operands[0], "expand")
    if not repeat or repeat.result.rank != 5:
        return None
    single, (batch, groups, copies, *rest) = repeat.operands[0], repeat.result.shape
    if single.shape != replaced(repeat.result.shape, 2, 1) or heads.shape != (batch, groups * copies, *rest):
        return None
    return b.reshape(single, replaced(single.shape, 2))


@RULES.on("attention")
def share_key_heads(b: Builder, op: Op) -> Value | None:
    q, *repeated = op.operands[:3]
    k, v = (_before_repeating_heads(b, one) for one in repeated)
    if not k or not v or k.shape[1] != v.shape[1]:
        return None
    return b.build("attention", q, k, v, *op.operands[3:], **op.attributes).result
