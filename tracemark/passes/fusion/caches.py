"""Fuses attention with the growth of a key-value cache that is state, so that the runtime can append in place."""

from collections import Counter
from functools import partial

import torch

from tracemark.ir import Builder, Dim, EntryPoint, Module, Op, Rewriter, Value, dims
from tracemark.ir.matching import producer
from tracemark.ir.ops.attention_kernels import split_and_zeroed
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.ops.heads import join_heads
from tracemark.ir.types import replaced
from tracemark.passes.fusion.causality import is_causal
from tracemark.passes.fusion.kernel_operands import bias_and_row_factor, fits_kernels, head_count, recomputed_on_nan
from tracemark.signatures.signature import Condition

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
            q, keys, values = op.operands[:3]
            assert keys.op is not None and values.op is not None
            tokens, surplus, causal = q.shape[0] * q.shape[2], keys.shape[2] - values.shape[2], _is_causal(op)
            is_checkable = dims.symbols(tokens) | dims.symbols(surplus) <= given_sizes
            # Only the causal form of the kernel takes several tokens for each of several caches.
            if _fits_cache_kernel(op) and (causal or q.shape[0] == 1) and is_checkable:
                _add_conditions(entry, op, tokens, surplus)
                rewriter.fuse([keys.op, values.op, op], op, partial(_attend_to_caches, op, causal))


def has_cache(module: Module) -> bool:
    """Whether some attention reads keys that it was given and new ones. Such a model mostly runs on a few rows."""
    ops = [op for graph in module.graphs() for op in graph if op.kind in ("attention", "cached_attention")]
    joinings = (producer(op.operands[1], "concat") for op in ops)
    return any(op.kind == "cached_attention" for op in ops) or any(one and one.operands[0].name for one in joinings)


def _only_appends(cache: Value, state: str | None) -> bool:
    """Whether it is the state with more positions, and nothing but one attention sees the old value or the new."""
    joining = producer(cache, "concat")
    if not joining or joining["axis"] != 2 or len(joining.operands) != 2 or len(cache.users) != 2:
        return False
    past, new = joining.operands
    return past.name == state and len(past.users) == 1 and new is not past and not isinstance(past.shape[2], int)


def _fits_cache_kernel(attention: Op) -> bool:
    q, keys, values, *mask = attention.operands
    if not fits_kernels(attention) or attention["causal"] or q.shape[3] % _FEATURE_MULTIPLE:
        return False
    if keys is values or {keys, values} & {q, *mask}:
        return False
    added = [cache.op.operands[1].shape[2:] for cache in (keys, values) if cache.op]
    return added == [q.shape[2:]] * 2


def _is_causal(attention: Op) -> bool:
    q, _, _, *masks = attention.operands
    return q.shape[2] == 1 or any(one.shape[2] == q.shape[2] and one.shape[3] != 1 and is_causal(one) for one in masks)


def _attend_to_caches(attention: Op, causal: bool, b: Builder) -> list[Value]:
    q, keys, values = attention.operands[:3]
    assert keys.op is not None and values.op is not None
    (past_keys, k), (past_values, v), heads = keys.op.operands, values.op.operands, head_count(q)
    bias, factor = bias_and_row_factor(b, attention)
    form = {"heads": heads, "key_heads": head_count(k), "scale": attention["scale"], "causal": causal}
    joined = [join_heads(b, one) for one in (q, k, v)]
    mixed, *caches = b.cached_attention(*joined, past_keys, past_values, bias, **form)
    if causal and q.shape[2] != 1:
        mixed = _with_nan_scores(b, mixed, joined[0], joined[1], heads, head_count(k))

    def without_spare_room(inner: Builder) -> list[Value]:
        return [inner.gather(cache, inner.iota(cache.shape[2]), axis=2) for cache in caches]

    return [*caches, recomputed_on_nan(b, attention, split_and_zeroed(b, mixed, heads, factor), without_spare_room)]


def _with_nan_scores(b: Builder, mixed: Value, q: Value, k: Value, heads: int, key_heads: int) -> Value:
    """Put NaN where a query or a new key holds one. Given several tokens, the causal kernel gives numbers there."""
    batch, tokens, width = q.shape
    grouped = (batch, tokens, key_heads, heads // key_heads, width // heads)

    def marked(inner: Builder) -> Value:
        by_query = inner.nan_marks(inner.reshape(q, grouped), axes=(4,))
        by_key_head = inner.nan_marks(inner.reshape(k, replaced(grouped, 3, 1)), axes=(1, 4))
        return inner.reshape(inner.add(inner.reshape(mixed, grouped), inner.add(by_query, by_key_head)), mixed.shape)

    return choose(b, b.less(1, b.tensor(tokens, torch.int64)), marked, lambda _: mixed)


def _add_conditions(entry: EntryPoint, attention: Op, tokens: Dim, surplus_keys: Dim) -> None:
    """The kernel kills the process when it is given no tokens, and takes the keys' length for that of the values."""
    reason = f"the cache at {attention.origins[-1].source_location} is appended to in place"
    proven = {f"{tokens} >= 1": dims.at_most(1, tokens), f"{surplus_keys} == 0": surplus_keys == 0}
    known = {one.expression for one in entry.conditions}
    added = [Condition(text, reason) for text, holds in proven.items() if not holds and text not in known]
    entry.conditions = [*entry.conditions, *added]
