"""Scaled dot-product attention."""

from typing import Any

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.lowerings.copies import warn_of_training
from tracemark.ir import SymDim, Value, dims
from tracemark.ir.types import broadcast


@lowers(aten.scaled_dot_product_attention)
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
    if dropout:
        warn_of_training(b, "attention dropout is active")
    features = q.shape[-1]
    if dropout or (causal and mask) or isinstance(features, SymDim) or not isinstance(scale, float | None):
        return NotImplemented
    if mask and mask.dtype not in (torch.bool, q.dtype):
        return NotImplemented
    rank = max(q.rank, k.rank, v.rank)
    q, k, v = (b.with_rank(one, max(rank, 4)) for one in (q, k, v))
    batch = broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    (key_heads,) = broadcast(k.shape[-3:-2], v.shape[-3:-2]) if not enable_gqa else k.shape[-3:-2]
    heads = key_heads if q.shape[-3] == 1 else q.shape[-3]
    if dims.exact_quotient(heads, key_heads) is None or (enable_gqa and k.shape[-3] != v.shape[-3]):
        return NotImplemented

    def four_axes(x: Value, heads: dims.Dim) -> Value:
        return b.reshape(b.expand(x, (*batch, heads, *x.shape[-2:])), (dims.product(batch), heads, *x.shape[-2:]))

    if mask:
        mask = b.with_rank(mask, q.rank)
        mask = four_axes(mask, mask.shape[-3]) if q.rank > 4 else mask
    scale = (features**-0.5 if features else 1.0) if scale is None else scale
    operands = four_axes(q, heads), four_axes(k, key_heads), four_axes(v, key_heads), mask
    result = b.attention(*operands, scale=scale, causal=causal, zero_blind_rows=True)
    return b.reshape(result, (*batch, *result.shape[1:])[-rank:])
