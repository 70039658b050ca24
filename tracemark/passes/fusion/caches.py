"""Fuses attention with the growth of a key-value cache that is state, so that the runtime can append in place."""

from collections import Counter

import torch

from tracemark.formats.signature import Condition
from tracemark.ir import Builder, EntryPoint, Module, Op, Rewriter, Value, dims
from tracemark.ir.matching import producer
from tracemark.ir.ops.attention import additive_mask
from tracemark.ir.ops.attention_kernels import split_and_zeroed
from tracemark.ir.ops.heads import join_heads
from tracemark.passes.fusion.causality import is_causal

_FEATURE_MULTIPLE = 8


def fuse_caches(module: Module, rewriter: Rewriter) -> None:
    for entry in module.entry_points.values():
        returned, given_sizes = Counter(entry.graph.results), entry.input_sizes().keys()
        updates = {
            result: output.updates
            for output, result in zip(entry.outputs, entry.graph.results, strict=True)
            if output.updates in module.states and returned[result] == 1
        }
        for op in entry.graph if updates else ():
            if op.kind != "attention" or not all(_only_appends(one, updates.get(one)) for one in op.operands[1:3]):
                continue
            (q, keys, values), origin = op.operands[:3], op.origins[-1]
            is_checkable = dims.symbols(q.shape[0] * q.shape[2]) <= given_sizes
            built = rewriter.rewrite(op, _attend_to_caches) if is_checkable and _fits_kernel(op) else None
            for fused in (one for one in built or () if one.kind == "cached_attention" and not one.results[1].users):
                for cache, result in zip((keys, values), fused.results[1:], strict=True):
                    assert cache.op is not None
                    rewriter.absorb(cache.op, result)
                _require_tokens(entry, q, f"the cache at {origin.source_location} is appended to in place")


def _only_appends(cache: Value, state: str | None) -> bool:
    """Whether it is the state with more positions, and nothing but one attention sees the old value or the new."""
    joining = producer(cache, "concat")
    if not joining or joining["axis"] != 2 or len(joining.operands) != 2 or len(cache.users) != 2:
        return False
    past, new = joining.operands
    return past.name == state and len(past.users) == 1 and new is not past and not isinstance(past.shape[2], int)


def _fits_kernel(attention: Op) -> bool:
    q, keys, values, *mask = attention.operands
    if keys is values or {keys, values} & {q, *mask} or attention["causal"] or attention["scale"] <= 0:
        return False
    heads, key_heads, features = q.shape[1], keys.shape[1], q.shape[3]
    are_static = isinstance(heads, int) and isinstance(key_heads, int) and isinstance(features, int)
    if q.dtype != torch.float32 or not are_static or features % _FEATURE_MULTIPLE or not heads * features:
        return False
    added = [cache.op.operands[1].shape[2:] for cache in (keys, values) if cache.op]
    return added == [q.shape[2:]] * 2


def _attend_to_caches(b: Builder, op: Op) -> Value | None:
    q, keys, values, *mask = op.operands
    assert keys.op is not None and values.op is not None
    (past_keys, k), (past_values, v), (batch, heads, queries, _) = keys.op.operands, values.op.operands, q.shape
    assert isinstance(heads, int)
    causal = queries == 1 or (
        bool(mask) and mask[0].shape[2] == queries and mask[0].shape[3] != 1 and is_causal(mask[0])
    )
    if not causal and batch != 1:
        # Only its causal form takes several tokens for each of several caches.
        return None
    bias, sighted = additive_mask(b, mask[0], q.dtype, op["zero_blind_rows"]) if mask else (None, None)
    operands = *(join_heads(b, one) for one in (q, k, v)), past_keys, past_values
    bias = bias and b.expand(bias, (*bias.shape[:2], queries, keys.shape[2]))
    mixed, _, _ = b.cached_attention(
        *operands, bias, heads=heads, key_heads=k.shape[1], scale=op["scale"], causal=causal
    )
    return split_and_zeroed(b, mixed, heads, sighted)


def _require_tokens(entry: EntryPoint, q: Value, reason: str) -> None:
    """The kernel kills the process when it is given none."""
    tokens = q.shape[0] * q.shape[2]
    expression = f"{tokens} >= 1"
    if not dims.at_most(1, tokens) and all(one.expression != expression for one in entry.conditions):
        entry.conditions = [*entry.conditions, Condition(expression, reason)]
