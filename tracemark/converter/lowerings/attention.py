"""Scaled dot-product attention."""

import math
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.random import warn_of_training
from tracemark.ir import Dim, SymDim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.attention import additive_mask, blind_rows, causal_mask
from tracemark.ir.types import broadcast


@lowers("aten.scaled_dot_product_attention")
def scaled_dot_product_attention(
    b: LoweringBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    if causal and mask:
        mask, causal = _hide_later_keys(b, mask, q.shape[-2], k.shape[-2]), False
    if dropout:
        warn_of_training(b, "attention dropout is active")
        bias = additive_mask(b, mask, q.dtype, zero_blind_rows=False)[0] if mask and mask.dtype == torch.bool else mask
        explicit = aten._scaled_dot_product_attention_math.default
        return b.call(explicit, q, k, v, bias, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    if mask and mask.dtype not in (torch.bool, q.dtype):
        wide = torch.promote_types(q.dtype, mask.dtype)
        attended = attend(b, b.cast(q, wide), b.cast(k, wide), b.cast(v, wide), b.cast(mask, wide), causal, scale)
        return b.cast(attended, q.dtype)
    return attend(b, q, k, v, mask, causal, scale)


def _hide_later_keys(b: LoweringBuilder, mask: Value, queries: Dim, keys: Dim) -> Value:
    visible = b.reshape(causal_mask(b, queries, keys), (queries, keys))
    hidden: Value = b.logical_and(visible, mask) if mask.dtype == torch.bool else b.where(visible, mask, -math.inf)
    return hidden


def _scaled(b: LoweringBuilder, q: Value, scale: float | None) -> tuple[Value, float]:
    """Return the queries and a constant scale. A default scale that depends on a dynamic size goes into the queries."""
    features = q.shape[-1]
    if scale is not None:
        return q, float(scale)
    if isinstance(features, SymDim):
        return b.div(q, b.cast(b.sqrt(b.tensor(features, torch.float64)), q.dtype)), 1.0
    return q, features**-0.5 if features else 1.0


def repeat_heads(b: LoweringBuilder, x: Value, heads: Dim) -> Value:
    *batch, given, length, features = x.shape
    if given == heads:
        return x
    repeated = b.expand(b.unsqueeze(x, -3), (*batch, given, heads // given, length, features))
    return b.reshape(repeated, (*batch, heads, length, features))


def attend(
    b: LoweringBuilder, q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | None
) -> Value:
    rank = max(q.rank, k.rank, v.rank)
    q, scale = _scaled(b, q, scale)
    q, k, v = (b.with_rank(one, max(rank, 4)) for one in (q, k, v))
    batch = broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads = broadcast(k.shape[-3:-2], v.shape[-3:-2])[0] if q.shape[-3] == 1 else q.shape[-3]
    if k.shape[-3] != v.shape[-3] or dims.exact_quotient(heads, k.shape[-3]) is None:
        k, v = repeat_heads(b, k, heads), repeat_heads(b, v, heads)
    key_heads = k.shape[-3]

    def four_axes(x: Value, heads: Dim) -> Value:
        return b.reshape(b.expand(x, (*batch, heads, *x.shape[-2:])), (dims.product(batch), heads, *x.shape[-2:]))

    if mask:
        mask = b.with_rank(mask, q.rank)
        mask = four_axes(mask, mask.shape[-3]) if q.rank > 4 else mask
    operands = four_axes(q, heads), four_axes(k, key_heads), four_axes(v, key_heads), mask
    result = b.attention(*operands, scale=scale, causal=causal, zero_blind_rows=True)
    return b.reshape(result, (*batch, *result.shape[1:])[-rank:])


@lowers("aten._scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    b: LoweringBuilder,
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> tuple[Value, Value]:
    """Return the attention and each row's log-sum-exp, which is for the backward pass and is rarely read."""
    attended = scaled_dot_product_attention(b, q, k, v, attn_mask, dropout, causal, scale=scale, enable_gqa=True)
    queries, scale = _scaled(b, widened(b, q), scale)
    keys = repeat_heads(b, widened(b, k), q.shape[1])
    scores = b.matmul(b.mul(queries, scale), b.swap_axes(keys, 2, 3))
    if attn_mask:
        scores = b.add(scores, b.cast(attn_mask, scores.dtype))
    if causal:
        scores = _hide_later_keys(b, scores, q.shape[2], k.shape[2])
    peak = b.reduce_max(scores, axes=(3,))
    total = b.add(peak, b.log(b.reduce_sum(b.exp(b.sub(scores, peak)), axes=(3,))))
    return attended, b.reshape(b.where(blind_rows(b, scores), 0.0, total), q.shape[:3])
