"""Rewrites into ONNX Runtime's own operators, where those measure faster."""

import torch

from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.ops.attention import join_heads, split_heads

RULES = Rules()


@RULES.on("attention")
def use_flash_attention(b: Builder, op: Op) -> Value | None:
    """Without a mask, the CPU kernel never stores the scores. With one, it is no faster than the decomposition."""
    q, k, v, *mask = op.operands
    heads, features = q.shape[1], q.shape[3]
    if mask or op["causal"] or q.dtype != torch.float32 or not isinstance(heads, int) or not isinstance(features, int):
        return None
    # The kernel takes a scale of 0 to mean the default, and cannot attend to no keys.
    if k.shape[1] != heads or v.shape[3] != features or op["scale"] <= 0 or not dims.at_most(1, k.shape[2]):
        return None
    joined = b.multi_head_attention(*(join_heads(b, one) for one in (q, k, v)), heads=heads, scale=op["scale"])
    return split_heads(b, joined, heads)
