"""Chooses a kernel for each attention."""

import math
from collections.abc import Callable

import torch

from tracemark.ir import Builder, Dim, Op, Rules, Value, dims
from tracemark.ir.matching import producer
from tracemark.ir.ops.attention import additive_mask
from tracemark.ir.ops.attention_kernels import split_and_zeroed
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.ops.heads import join_heads, split_heads
from tracemark.passes.fusion.kernel_operands import (
    bias_and_row_factor,
    fits_kernels,
    head_count,
    kernel_bias,
    recomputed_on_nan,
)

ATTENTION_OPSET = 23

STANDARD_RULES = Rules()
FLASH_RULES = Rules()
ONNXRUNTIME_RULES = Rules()

_MOST_KEYS_WITHOUT_FLASH = 512
"""Up to here a head's scores stay in the processor's cache, and storing them is the quicker way."""


def use_flash_kernel(b: Builder, op: Op) -> Value | None:
    q, k, v, *mask = op.operands
    if mask or op["causal"] or not fits_kernels(op) or (k.shape[1], v.shape[3]) != (q.shape[1], q.shape[3]):
        return None
    if not dims.at_most(1, k.shape[2]):
        return None
    joined = b.flash_attention(*(join_heads(b, one) for one in (q, k, v)), heads=head_count(q), scale=op["scale"])
    return split_heads(b, joined, head_count(q))


FLASH_RULES.on("attention")(use_flash_kernel)


@ONNXRUNTIME_RULES.on("attention")
def use_fastest_kernel(b: Builder, op: Op) -> Value | None:
    q, k, v, *mask = op.operands
    # A cache lies head by head, and is read quickest by products that stack the queries which share a key head.
    if not fits_kernels(op) or not (producer(v, "transpose") or v.shape[1] == 1 or v.shape[2] == 1):
        return None
    if not dims.at_most(k.shape[2], _MOST_KEYS_WITHOUT_FLASH) and (flash := use_flash_kernel(b, op)):
        return flash
    bias = _bias(b, op, mask[0]) if mask else None
    joined = [join_heads(b, one) for one in (q, k, v)]
    work = q.shape[0] * q.shape[2] * (1 if k.shape[2] == q.shape[2] else k.shape[2])
    mixed = _unless_empty(b, op, work, lambda inner: _attend(inner, op, joined, bias))
    return recomputed_on_nan(b, op, split_heads(b, mixed, head_count(q)))


@STANDARD_RULES.on("attention")
def use_standard_operator(b: Builder, op: Op) -> Value | None:
    """Runtimes differ on rows that see no key: they gave NaN for them until the standard said zeros."""
    if not fits_kernels(op):
        return None
    bias, factor = bias_and_row_factor(b, op)
    joined = [join_heads(b, one) for one in op.operands[:3]]
    mixed = split_and_zeroed(b, _attend(b, op, joined, bias), head_count(op.operands[0]), factor)
    return recomputed_on_nan(b, op, mixed)


def _attend(b: Builder, op: Op, joined: list[Value], bias: Value | None) -> Value:
    heads, key_heads = map(head_count, op.operands[:2])
    form = {"heads": heads, "key_heads": key_heads, "scale": op["scale"], "causal": op["causal"]}
    return b.build("joined_attention", *joined, bias, **form).result


def _bias(b: Builder, op: Op, mask: Value) -> Value:
    """The kernel gives zeros for a row that sees no key, and passes on a NaN in its bias."""
    bias, _ = additive_mask(b, mask, torch.float32, zero_blind_rows=False)
    if not op["zero_blind_rows"]:
        bias = b.where(b.equal(b.reduce_max(bias, axes=(3,)), -math.inf), b.tensor(math.nan, bias.dtype), bias)
    return kernel_bias(b, op, bias)


def _unless_empty(b: Builder, op: Op, work: Dim, attend: Callable[[Builder], Value]) -> Value:
    """The kernel refuses an empty batch or sequence, for which the result is zeros. The branch costs no time."""
    if dims.at_most(1, work):
        return attend(b)
    batch, heads, queries, features = op.result.shape
    has_work = b.less(b.tensor(0, torch.int64), b.tensor(work, torch.int64))
    return choose(b, has_work, attend, lambda inner: inner.full((batch, queries, heads * features), 0.0, torch.float32))
