"""Attention and rotary embedding."""

import torch

from tracemark.backends.onnx.emitters.kernels import ONNXRUNTIME_DOMAIN, TRANSFORMER_OPSET
from tracemark.backends.onnx.nodes import NodeWriter, emits, onnx_dtype
from tracemark.ir import Dim, Op

_INT32 = onnx_dtype(torch.int32)
_BIAS_INPUT = 10
_QUERY_LENGTHS_INPUT = 16


@emits("attention")
def attention(
    w: NodeWriter, op: Op, q: str, k: str, v: str, *mask: str, scale: float, causal: bool, zero_blind_rows: bool
) -> str:
    scores = (op.operands[0].shape[2], op.operands[1].shape[2])
    if mask and op.operands[3].shape[2:] != scores:
        # ONNX Runtime broadcasts a mask only over the batch and the heads.
        mask = (w.node("Expand", *mask, w.ints(scores)),)
    return w.node("Attention", q, k, v, *mask, scale=scale, is_causal=int(causal))


@emits("joined_attention")
def joined_attention(
    w: NodeWriter, op: Op, *operands: str, heads: int, key_heads: int, scale: float, causal: bool
) -> str:
    return w.node("Attention", *operands, q_num_heads=heads, kv_num_heads=key_heads, scale=scale, is_causal=int(causal))


@emits("flash_attention")
def flash_attention(
    w: NodeWriter, op: Op, q: str, k: str, v: str, *bias: str, heads: int, scale: float, causal: bool = False
) -> str:
    form = {"num_heads": heads, "scale": scale, "unidirectional": 1 if causal else None}
    return w.node("MultiHeadAttention", q, k, v, *(bias and ("", "", *bias)), domain=ONNXRUNTIME_DOMAIN, **form)


@emits("cached_attention")
def cached_attention(
    w: NodeWriter, op: Op, *operands: str, heads: int, key_heads: int, scale: float, causal: bool
) -> list[str]:
    (batch, queries, _), keys = op.operands[0].shape, op.results[1].shape[2]

    def for_each_cache(count: Dim) -> str:
        return w.shared("Expand", w.shared("Cast", w.ints([count]), to=_INT32), w.ints([batch]))

    lengths = for_each_cache(keys - 1), w.shared("Cast", w.ints([keys]), to=_INT32)
    optional = {_BIAS_INPUT: operands[5]} if len(operands) > 5 else {}
    if causal and queries != 1:
        # Without this input, the kernel refuses several tokens for each of several caches.
        optional[_QUERY_LENGTHS_INPUT] = for_each_cache(queries)
    inputs = [*operands[:5], *lengths]
    inputs += [optional.get(index, "") for index in range(len(inputs), max(optional, default=0) + 1)]
    return w.nodes(
        "GroupQueryAttention",
        *inputs,
        outputs=3,
        domain=ONNXRUNTIME_DOMAIN,
        num_heads=heads,
        kv_num_heads=key_heads,
        scale=scale,
        causal=int(causal),
    )


@emits("rotary_embedding")
def rotary_embedding(w: NodeWriter, op: Op, x: str, cos: str, sin: str, *, heads: int, interleaved: bool) -> str:
    turned = 2 * op.operands[1].shape[2]
    part = None if heads * turned == op.result.shape[2] else turned
    form = {"num_heads": heads, "interleaved": int(interleaved)}
    if w.opset >= TRANSFORMER_OPSET:
        return w.node("RotaryEmbedding", x, cos, sin, **form, rotary_embedding_dim=part)
    # ONNX Runtime's own operator looks its angles up in tables. These have a row for each token.
    batch, length, pairs = op.operands[1].shape
    rows = w.shared("Range", w.scalar(0), w.scalar(batch * length), w.scalar(1))
    rows = w.shared("Reshape", rows, w.ints([batch, length]), allowzero=1)
    tables = (w.node("Reshape", one, w.ints([-1, pairs])) for one in (cos, sin))
    return w.node("RotaryEmbedding", x, rows, *tables, domain=ONNXRUNTIME_DOMAIN, **form, rotary_embedding_dim=turned)
