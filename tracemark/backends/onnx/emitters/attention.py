"""Attention and rotary embedding."""

from collections.abc import Callable, Sequence

import torch

from tracemark.backends.onnx.emitters.kernels import ONNXRUNTIME_DOMAIN, TRANSFORMER_OPSET
from tracemark.backends.onnx.nodes import NodeWriter, emits, onnx_dtype
from tracemark.ir import Op, dims

_INT32 = onnx_dtype(torch.int32)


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
    """Emit GroupQueryAttention, and a branch to run it row by row where it would refuse the batch.

    Before ONNX Runtime 1.32, the kernel cannot add several tokens to each of several caches that are not empty.
    """
    (batch, queries, _), past, keys = op.operands[0].shape, op.operands[3].shape[2], op.results[1].shape[2]
    last, total = (w.shared("Cast", w.ints([count]), to=_INT32) for count in (keys - 1, keys))
    # The attribute came in 1.30, and a single query sees every key anyway.
    form = {"num_heads": heads, "kv_num_heads": key_heads, "scale": scale}
    form |= {} if causal or queries == 1 else {"causal": 0}

    def attend(inner: NodeWriter, tensors: Sequence[str], lasts: str) -> list[str]:
        bias = ("", "", "", *tensors[5:]) if tensors[5:] else ()
        inputs = *tensors[:5], lasts, total, *bias
        return inner.nodes("GroupQueryAttention", *inputs, outputs=3, domain=ONNXRUNTIME_DOMAIN, **form)

    lasts, refused = w.shared("Expand", last, w.ints([batch])), (batch - 1) * (queries - 1) * past
    if refused == 0:
        return attend(w, operands, lasts)
    by_row, at_once = w.nested(), w.nested()
    rows = _row_by_row(by_row, op, operands, lambda inner, tensors: attend(inner, tensors, last))
    for branch, names in ((by_row, rows), (at_once, attend(at_once, operands, lasts))):
        for name, result in zip(names, op.results, strict=True):
            branch.add_output(name, result.type)
    is_refused = w.shared("Greater", w.scalar(refused), w.scalar(0))
    return w.nodes("If", is_refused, outputs=3, then_branch=by_row.graph, else_branch=at_once.graph)


def _row_by_row(
    w: NodeWriter, op: Op, operands: Sequence[str], compute: Callable[[NodeWriter, Sequence[str]], Sequence[str]]
) -> list[str]:
    """Emit a Scan that computes the op for each row of a batch, as a batch of one."""
    body, axis, scanned, arguments = w.nested(), w.ints([1]), [], []
    for name, operand in zip(operands, op.operands, strict=True):
        is_shared = operand.shape[0] == 1
        scanned += [] if is_shared else [w.node("Unsqueeze", name, axis)]
        arguments.append(name if is_shared else body.add_input(operand.type.with_axis(0, 1)))
    for name, result in zip(compute(body, arguments), op.results, strict=True):
        body.add_output(name, result.type.with_axis(0, 1))
    stacks = w.nodes("Scan", *scanned, outputs=len(op.results), body=body.graph, num_scan_inputs=len(scanned))
    return [w.node("Squeeze", stack, axis) for stack in stacks]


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
