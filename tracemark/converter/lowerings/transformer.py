"""The fused operators behind the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tracemark.converter.importer.lowering import decomposes

_PADDING_MASK = 1


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


@decomposes("aten._transform_bias_rescale_qkv")
def split_projections(qkv: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (_split_heads(one, heads) for one in (qkv + bias).chunk(3, -1))
    return q / math.sqrt(q.shape[-1]), k, v


@decomposes("aten._native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    features: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    # Any mask element other than zero hides its key.
    projections = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (_split_heads(one, heads) for one in projections)
    scores = (q / math.sqrt(features // heads)) @ k.transpose(2, 3)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK and mask.ndim == 2 else mask
        scores = torch.where(hidden.bool(), -math.inf, scores)
    weights = scores.softmax(-1)
    attended = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return attended, (weights.mean(1) if average_weights else weights) if need_weights else None


@decomposes("aten._transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor,
    features: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, features, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        raised = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(raised) if use_gelu else F.relu(raised), down_weight, down_bias)

    for block, weight, bias in (
        (attend, first_norm_weight, first_norm_bias),
        (feed_forward, second_norm_weight, second_norm_bias),
    ):
        if norm_first:
            x = x + block(F.layer_norm(x, (features,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (features,), weight, bias, eps)
    return x
