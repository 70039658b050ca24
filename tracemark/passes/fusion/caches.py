"""Fuses attention with the growth of a key-value cache that is state, so that the runtime can append in place.

The kernel's causal form skips the keys that came after a query, and the runtime drops those that a sliding window has
left behind. `masks` proves that the attention's mask hides them anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial

import torch

from tracemark.ir import Builder, Dim, EntryPoint, Module, Op, Rewriter, Value, dims
from tracemark.ir.matching import producer
from tracemark.ir.ops.attention import join_heads, replaces_scores
from tracemark.ir.ops.attention_kernels import split_heads_and_mask_rows
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.types import with_axis_replaced
from tracemark.passes.finiteness import finite_values
from tracemark.passes.fusion.attention import bias_and_row_factor, fits_kernels, head_count, recomputed_on_nan
from tracemark.passes.fusion.biases import with_moderate_bias
from tracemark.passes.fusion.masks import is_causal, window_of
from tracemark.signatures.signature import Condition

_FEATURE_MULTIPLE = 8


def fuse_caches(module: Module, rewriter: Rewriter, dtypes: Collection[torch.dtype] = (torch.float32,)) -> None:
    """Replace each attention that reads two growing caches with a `cached_attention`, which also appends to them.

    `dtypes` are those that the kernel takes.

    Before:
        all_keys = concat(keys, k, axis=2)
        all_values = concat(values, v, axis=2)
        y = attention(q, all_keys, all_values, scale=0.5, ...)
    After, between ops that join and split the heads:
        y, all_keys, all_values = cached_attention(q, k, v, keys, values, scale=0.5, ...)
    """
    found = {op: entry for entry in module.entry_points.values() for op in _appending(module, entry, dtypes)}
    windows, finite = _windows(module, found), finite_values(module) if found else set()
    # Fusing one replaces values that the others read.
    are_finite = {op: finite.issuperset(op.operands[:3]) for op in found}
    for op, entry in found.items():
        _add_conditions(entry, op)
        fused = partial(_attend_to_caches, op, windows.get(op), are_finite[op])
        rewriter.fuse([*_joinings(op), op], op, fused)


def has_cache(module: Module) -> bool:
    """Return whether some attention reads both given keys and new ones. Such a model mostly runs on a few rows."""
    ops = [op for graph in module.graphs() for op in graph if op.kind in ("attention", "cached_attention")]
    joinings = (producer(op.operands[1], "concat") for op in ops)
    return any(op.kind == "cached_attention" for op in ops) or any(one and one.operands[0].name for one in joinings)


def _appending(module: Module, entry: EntryPoint, dtypes: Collection[torch.dtype]) -> Iterator[Op]:
    """Yield the attentions that the kernel can run, with the growth of their caches."""
    returned, given_sizes = Counter(entry.graph.results), entry.input_sizes().keys()
    updates = {
        result: output.updates
        for output, result in zip(entry.outputs, entry.graph.results, strict=True)
        if output.updates in module.states and returned[result] == 1
    }
    for op in entry.graph if updates else ():
        if op.kind != "attention" or not all(_only_appends(one, updates.get(one)) for one in op.operands[1:3]):
            continue
        is_checkable = all(dims.symbols(size) <= given_sizes for size in _checked_sizes(op))
        # Only the causal form of the kernel takes several tokens for each of several caches.
        if _fits_cache_kernel(op, dtypes) and (is_causal(op) or op.result.shape[0] == 1) and is_checkable:
            yield op


def _joinings(attention: Op) -> list[Op]:
    return [cache.op for cache in attention.operands[1:3] if cache.op]


def _states(attention: Op) -> tuple[str, ...]:
    return tuple(joining.operands[0].name for joining in _joinings(attention))


def _windows(module: Module, attentions: Collection[Op]) -> Mapping[Op, int]:
    """Return the window of each attention whose caches no entry point reads or writes beyond that."""
    uses: Counter[str | None] = Counter()
    for entry in module.entry_points.values():
        uses.update({one.name for one in entry.graph.arguments if one.users} | {one.updates for one in entry.outputs})
    readers: dict[tuple[str, ...], list[Op]] = defaultdict(list)
    for op in attentions:
        readers[_states(op)].append(op)
    windows: dict[Op, int] = {}
    for states, ops in readers.items():
        widths = [width for op in ops if _may_drop_keys(op) and (width := window_of(op))]
        if all(uses[state] == len(widths) for state in states):
            windows |= dict.fromkeys(ops, max(widths))
    return windows


def _may_drop_keys(attention: Op) -> bool:
    """Return whether the attention is for the CPU, and has no fallback for a NaN, which reads every key."""
    mask = next(iter(attention.operands[3:]), None)
    return attention.result.dtype == torch.float32 and not replaces_scores(mask, attention["zero_blind_rows"])


def _only_appends(cache: Value, state: str | None) -> bool:
    """Return whether `cache` is the state with more positions, and only one attention reads the old or new value."""
    joining = producer(cache, "concat")
    if not joining or joining["axis"] != 2 or len(joining.operands) != 2 or len(cache.users) != 2:
        return False
    past, new = joining.operands
    return past.name == state and len(past.users) == 1 and new is not past and not isinstance(past.shape[2], int)


def _fits_cache_kernel(attention: Op, dtypes: Collection[torch.dtype]) -> bool:
    q, keys, values, *mask = attention.operands
    if not fits_kernels(attention, dtypes) or attention["causal"] or q.shape[3] % _FEATURE_MULTIPLE:
        return False
    if keys is values or {keys, values} & {q, *mask}:
        return False
    added = [cache.op.operands[1].shape[2:] for cache in (keys, values) if cache.op]
    return added == [q.shape[2:]] * 2


def _attend_to_caches(attention: Op, window: int | None, is_finite: bool, b: Builder) -> list[Value]:
    q = attention.operands[0]
    (past_keys, k), (past_values, v) = (joining.operands for joining in _joinings(attention))
    heads, causal = head_count(q), is_causal(attention)
    bias, factor = bias_and_row_factor(b, attention)
    if bias and bias.dtype != q.dtype:
        q, bias = with_moderate_bias(b, attention, bias)
    form = {"heads": heads, "key_heads": head_count(k), "scale": attention["scale"], "causal": causal}
    form |= {"window": window} if window else {}
    joined = [join_heads(b, one) for one in (q, k, v)]
    mixed, *caches = b.cached_attention(*joined, past_keys, past_values, bias, **form)
    if causal and q.shape[2] != 1 and not is_finite:
        mixed = _with_nan_scores(b, mixed, joined[0], joined[1], heads, head_count(k))

    def without_spare_room(inner: Builder) -> list[Value]:
        return [inner.gather(cache, inner.iota(cache.shape[2]), axis=2) for cache in caches]

    return [
        *caches,
        recomputed_on_nan(b, attention, split_heads_and_mask_rows(b, mixed, heads, factor), without_spare_room),
    ]


def _with_nan_scores(b: Builder, mixed: Value, q: Value, k: Value, heads: int, key_heads: int) -> Value:
    """Put NaN where a query or a new key holds one. Given several tokens, the causal kernel gives numbers there."""
    batch, tokens, width = q.shape
    grouped = (batch, tokens, key_heads, heads // key_heads, width // heads)

    def marked(inner: Builder) -> Value:
        by_query = inner.nan_marks(inner.reshape(q, grouped), axes=(4,))
        by_key_head = inner.nan_marks(inner.reshape(k, with_axis_replaced(grouped, 3, 1)), axes=(1, 4))
        return inner.reshape(inner.add(inner.reshape(mixed, grouped), inner.add(by_query, by_key_head)), mixed.shape)

    return choose(b, b.less(1, b.tensor(tokens, torch.int64)), marked, lambda _: mixed)


def _checked_sizes(attention: Op) -> tuple[Dim, Dim]:
    """Return the number of new tokens, and how many more keys there are than values."""
    q, keys, values = attention.operands[:3]
    return q.shape[0] * q.shape[2], keys.shape[2] - values.shape[2]


def _add_conditions(entry: EntryPoint, attention: Op) -> None:
    """Require at least one token, and as many keys as values.

    The kernel kills the process when it is given no tokens, and takes the keys' length for that of the values.
    """
    tokens, surplus_keys = _checked_sizes(attention)
    reason = f"the cache at {attention.origins[-1].source_location} is appended to in place"
    proven = {f"{tokens} >= 1": dims.at_most(1, tokens), f"{surplus_keys} == 0": surplus_keys == 0}
    known = {one.expression for one in entry.conditions}
    added = [Condition(text, reason) for text, holds in proven.items() if not holds and text not in known]
    entry.conditions = [*entry.conditions, *added]
