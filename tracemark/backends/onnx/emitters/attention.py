"""Attention and rotary embedding."""

from tracemark.backends.onnx.emitters.kernels import ONNXRUNTIME_DOMAIN, TRANSFORMER_OPSET
from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, dims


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
    tables = [w.shared("Reshape", one, w.ints([-1, pairs])) for one in (cos, sin)]
    if not dims.at_most(1, batch):
        # The kernel refuses tables that are shorter than a sequence, even for an empty batch.
        missing = w.ints([0, 0, dims.maximum(length - batch * length, 0), 0])
        tables = [w.shared("Pad", one, missing) for one in tables]
    return w.node("RotaryEmbedding", x, rows, *tables, domain=ONNXRUNTIME_DOMAIN, **form, rotary_embedding_dim=turned)
