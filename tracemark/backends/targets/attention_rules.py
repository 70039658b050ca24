"""Chooses the kernel for each attention of an ONNX graph, and works around what those kernels get wrong."""

import math
from collections.abc import Callable, Sequence

import torch

from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.matching import producer
from tracemark.ir.ops.attention import Attention, additive_mask, join_heads, split_heads
from tracemark.ir.ops.attention_kernels import split_heads_and_mask_rows
from tracemark.ir.ops.control_flow import choose
from tracemark.passes.fusion.attention import (
    bias_and_row_factor,
    fits_kernels,
    head_count,
    kernel_bias,
    recomputed_on_nan,
)

ATTENTION_OPSET = 23

STANDARD_RULES = Rules()
FLASH_RULES = Rules()
"""The rules for ONNX Runtime below `ATTENTION_OPSET`."""
ONNXRUNTIME_RULES = Rules()

_MOST_KEYS_WITHOUT_FLASH = 512
"""Up to here a head's scores stay in the processor's cache, and storing them is the quicker way."""


@FLASH_RULES.on("attention")
def use_flash_kernel(b: Builder, op: Op) -> Value | None:
    """Replace `attention` with `flash_attention`, if it has no mask, is not causal and has no grouped heads."""
    q, k, v, *mask = op.operands
    if mask or op["causal"] or not fits_kernels(op) or (k.shape[1], v.shape[3]) != (q.shape[1], q.shape[3]):
        return None
    if not dims.at_most(1, k.shape[2]):
        return None
    joined, form = [join_heads(b, one) for one in (q, k, v)], {"heads": head_count(q), "scale": op["scale"]}
    mixed = unless_empty(b, op, lambda inner: inner.flash_attention(*joined, **form))
    return split_heads(b, mixed, head_count(q))


@ONNXRUNTIME_RULES.on("attention")
def use_fastest_kernel(b: Builder, op: Op) -> Value | Sequence[Value] | None:
    """Replace `attention` with `flash_attention` if there may be many keys, or else with `joined_attention`."""
    q, k, v, *mask = op.operands
    if not fits_kernels(op):
        return None
    if not (producer(v, "transpose") or v.shape[1] == 1 or v.shape[2] == 1):
        return _as_products(b, op)
    if not dims.at_most(k.shape[2], _MOST_KEYS_WITHOUT_FLASH) and (flash := use_flash_kernel(b, op)):
        return flash
    bias, factor = _bias_and_factor(b, op, mask[0]) if mask else (None, None)
    joined = [join_heads(b, one) for one in (q, k, v)]
    mixed = unless_empty(b, op, lambda inner: _attend(inner, op, joined, bias))
    return recomputed_on_nan(b, op, split_heads_and_mask_rows(b, mixed, head_count(q), factor))


def _as_products(b: Builder, op: Op) -> Value:
    """Attend to a cache, which lies head by head, by products that stack the queries which share a key head.

    The queries are scaled before their heads are split. ONNX Runtime would move a later factor into the product, which
    for one query then repacks the keys, and takes twice as long.
    """
    q, *others = op.operands
    if not producer(q, "transpose", "reshape"):
        return Attention.decompose(b, q, *others, **op.attributes)
    scaled = split_heads(b, b.mul(join_heads(b, q), op["scale"]), head_count(q))
    return Attention.decompose(b, scaled, *others, **{**op.attributes, "scale": 1.0})


@STANDARD_RULES.on("attention")
def use_standard_operator(b: Builder, op: Op) -> Value | None:
    """Replace `attention` with `joined_attention`, ONNX's own operator, and handle rows that see no key outside it."""
    # Runtimes differ on those rows: they gave NaN for them until the standard said zeros.
    if not fits_kernels(op):
        return None
    bias, factor = bias_and_row_factor(b, op)
    joined = [join_heads(b, one) for one in op.operands[:3]]
    mixed = split_heads_and_mask_rows(b, _attend(b, op, joined, bias), head_count(op.operands[0]), factor)
    return recomputed_on_nan(b, op, mixed)


def _attend(b: Builder, op: Op, joined: list[Value], bias: Value | None) -> Value:
    heads, key_heads = map(head_count, op.operands[:2])
    form = {"heads": heads, "key_heads": key_heads, "scale": op["scale"], "causal": op["causal"]}
    return b.build("joined_attention", *joined, bias, **form).result


def _bias_and_factor(b: Builder, op: Op, mask: Value) -> tuple[Value, Value | None]:
    """Return the kernel's bias, and a factor for its result. A row that sees no key gives zeros only from 1.28."""
    bias, factor = additive_mask(b, mask, torch.float32, op["zero_blind_rows"])
    if not op["zero_blind_rows"]:
        bias = b.where(b.equal(b.reduce_max(bias, axes=(3,)), -math.inf), b.tensor(math.nan, bias.dtype), bias)
    return kernel_bias(b, op, bias), factor


def unless_empty(b: Builder, op: Op, attend: Callable[[Builder], Value]) -> Value:
    """Call `attend`, or give zeros for an empty batch or sequence, which the kernel refuses. The branch is free."""
    (batch, heads, queries, features), keys, dtype = op.result.shape, op.operands[1].shape[2], op.result.dtype
    work = batch * queries * (1 if keys == queries else keys)
    if dims.at_most(1, work):
        return attend(b)
    has_work = b.less(b.tensor(0, torch.int64), b.tensor(work, torch.int64))
    return choose(b, has_work, attend, lambda inner: inner.full((batch, queries, heads * features), 0.0, dtype))
