"""Puts 16-bit attention in the form that TensorRT has a fused kernel for, which takes a mask of the same dtype."""

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.ops.attention import additive_mask, replaces_scores
from tracemark.ir.types import is_half

RULES = Rules()

_SWAMPS_ANY_SCORE = -1e8
"""In float32, adding a score to a bias this low changes nothing."""


def has_fused_kernel(op: Op) -> bool:
    q, k, v, *masks = op.operands
    if masks and replaces_scores(masks[0], op["zero_blind_rows"]):
        return False
    # The builder crashes on one tensor in all three places.
    is_one_tensor = q is k is v
    are_static = all(isinstance(size, int) for size in (q.shape[1], k.shape[1], q.shape[3]))
    return is_half(q.dtype) and are_static and k.shape[3] == v.shape[3] and op["scale"] > 0 and not is_one_tensor


@RULES.on("attention")
def narrow_mask(b: Builder, op: Op) -> Value | None:
    """Softmax ignores a shift, so each row's peak is moved to 0, and what is still out of range counts for nothing."""
    q, k, v, *masks = op.operands
    if not masks or not has_fused_kernel(op) or (masks[0].dtype == q.dtype and not op["zero_blind_rows"]):
        return None
    bias, sighted = additive_mask(b, masks[0], torch.float32, op["zero_blind_rows"])
    if masks[0].dtype != torch.bool:
        peaks = b.reduce_max(bias, axes=(3,))
        bias = b.sub(bias, peaks)
        # A row of nothing but finfo.min attends to every key alike.
        q = b.mul(q, b.cast(b.greater(peaks, _SWAMPS_ANY_SCORE), q.dtype))
    mask = b.cast(b.maximum(bias, torch.finfo(q.dtype).min / 2), q.dtype)
    mixed: Value = b.attention(q, k, v, mask, scale=op["scale"], causal=False, zero_blind_rows=False)
    return b.mul(mixed, b.cast(sighted, q.dtype)) if sighted else mixed
