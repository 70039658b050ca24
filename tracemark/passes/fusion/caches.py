"""Fuses attention with the growth of a key-value cache that is state, so that the runtime can append in place.

The kernel's causal form skips the keys that came after a query, and the runtime drops those that a sliding window has
left behind. `masks` proves that the attention's mask hides them anyway. Keys and values that are rounded as for an
int8 cache are stored in one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import torch

from tracemark.ir import Builder, Dim, EntryPoint, Module, Op, Rewriter, Value, dims
from tracemark.ir.constants import Stored
from tracemark.ir.matching import producer, single_use_producer
from tracemark.ir.ops.attention import join_heads, replaces_scores
from tracemark.ir.ops.attention_kernels import cache_scales, split_heads_and_mask_rows
from tracemark.passes.finiteness import finite_values
from tracemark.passes.fusion.attention import bias_and_row_factor, fits_kernels, head_count, recomputed_on_nan
from tracemark.passes.fusion.biases import with_moderate_bias
from tracemark.passes.fusion.masks import is_causal, is_only_causal, window_of
from tracemark.signatures.int8_caches import scales_name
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
    found = _appending(module, dtypes)
    finite = finite_values(module) if found else set()
    storage = _storage(module, found)
    # Fusing one replaces values that the others read.
    are_finite = {op: finite.issuperset(op.operands[:3]) for op in found}
    for op, entry in found.items():
        if _scales(op) and "scales" not in storage[op]:
            continue
        _add_conditions(entry, op)
        if _scales(op):
            _store_as_codes(module, op)
        roundings = [one.op for one in op.operands[1:3] if one.op and one.op.kind == "round_cache"]
        fused = partial(_attend_to_caches, op, storage[op], are_finite[op])
        rewriter.fuse([*_joinings(op), *roundings, op], op, fused)
        _return_codes(entry, rewriter)


def own_caches(module: Module) -> list[list[Op]]:
    """Return, for each pair of caches that only the CPU's kernel would read and write, the attentions that do so."""
    return list(_with_own_caches(module, _appending(module, (torch.float32,))))


def has_cache(module: Module) -> bool:
    """Return whether some attention reads both given keys and new ones. Such a model mostly runs on a few rows."""
    ops = [op for graph in module.graphs() for op in graph if op.kind in ("attention", "cached_attention")]
    joinings = (producer(op.operands[1], "concat") for op in ops)
    return any(op.kind == "cached_attention" for op in ops) or any(one and one.operands[0].name for one in joinings)


def _appending(module: Module, dtypes: Collection[torch.dtype]) -> dict[Op, EntryPoint]:
    """Return the attentions that the kernel can run with the growth of their caches, each with its entry point."""
    found = {}
    for entry in module.entry_points.values():
        returned, given_sizes = Counter(entry.graph.results), entry.input_sizes().keys()
        updates = {
            result: output.updates
            for output, result in zip(entry.outputs, entry.graph.results, strict=True)
            if output.updates in module.states and returned[result] == 1
        }
        for op in entry.graph if updates else ():
            if op.kind != "attention" or not all(_only_appends(one, updates.get(one)) for one in _caches(op)):
                continue
            is_checkable = all(dims.symbols(size) <= given_sizes for size in _checked_sizes(op))
            # Only the causal form of the kernel takes several tokens for each of several caches.
            if _fits_cache_kernel(op, dtypes) and (is_causal(op) or op.result.shape[0] == 1) and is_checkable:
                found[op] = entry
    return found


def _caches(attention: Op) -> list[Value]:
    """Return the keys and values as they are before any rounding for an int8 cache."""
    pairs = ((one, single_use_producer(one, "round_cache")) for one in attention.operands[1:3])
    return [rounding.operands[0] if rounding else one for one, rounding in pairs]


def _joinings(attention: Op) -> list[Op]:
    return [cache.op for cache in _caches(attention) if cache.op]


def _scales(attention: Op) -> tuple[tuple[float, ...], ...]:
    return tuple(rounding["scales"] for one in attention.operands[1:3] if (rounding := producer(one, "round_cache")))


def _storage(module: Module, attentions: Collection[Op]) -> dict[Op, dict[str, object]]:
    """Return each attention's `window` and `scales`, where all that use its caches can agree on them."""
    storage: dict[Op, dict[str, object]] = {op: {} for op in attentions}
    for ops in _with_own_caches(module, attentions):
        widths, (scales, *other_scales) = list(map(window_of, ops)), set(map(_scales, ops))
        shared: dict[str, object] = {"window": max(filter(None, widths))} if all(widths) else {}
        # The routes of a partitioned module have the states' dtypes written into them.
        shared |= {"scales": scales} if scales and not other_scales and not module.routes else {}
        storage |= dict.fromkeys(ops, shared)
    return storage


def _with_own_caches(module: Module, attentions: Iterable[Op]) -> Iterator[list[Op]]:
    """Yield the attentions of each pair of caches that nothing else uses, so that their storage is ours to choose.

    The fallback for a mask that replaces scores would read them, and only the CPU's kernel has the other forms.
    """
    uses: Counter[str | None] = Counter()
    for entry in module.entry_points.values():
        uses.update({one.name for one in entry.graph.arguments if one.users} | {one.updates for one in entry.outputs})
    readers: dict[tuple[str, ...], list[Op]] = defaultdict(list)
    for op in attentions:
        mask = next(iter(op.operands[3:]), None)
        if op.result.dtype == torch.float32 and not replaces_scores(mask, op["zero_blind_rows"]):
            readers[tuple(joining.operands[0].name for joining in _joinings(op))].append(op)
    return (ops for states, ops in readers.items() if all(uses[state] == len(ops) for state in states))


def _only_appends(cache: Value, state: str | None) -> bool:
    """Return whether `cache` is the state with more positions, and only one attention reads the old or new value."""
    joining = producer(cache, "concat")
    if not joining or joining["axis"] != 2 or len(joining.operands) != 2 or len(cache.users) != 2:
        return False
    past, new = joining.operands
    return past.name == state and len(past.users) == 1 and new is not past and not isinstance(past.shape[2], int)


def _fits_cache_kernel(attention: Op, dtypes: Collection[torch.dtype]) -> bool:
    (q, _, _, *mask), (keys, values) = attention.operands, _caches(attention)
    if not fits_kernels(attention, dtypes) or attention["causal"] or q.shape[3] % _FEATURE_MULTIPLE:
        return False
    if keys is values or {keys, values} & {q, *mask}:
        return False
    added = [cache.op.operands[1].shape[2:] for cache in (keys, values) if cache.op]
    return added == [q.shape[2:]] * 2


def _attend_to_caches(attention: Op, storage: Mapping[str, object], is_finite: bool, b: Builder) -> list[Value]:
    q = attention.operands[0]
    (past_keys, k), (past_values, v) = (joining.operands for joining in _joinings(attention))
    heads, causal = head_count(q), is_causal(attention)
    bias, factor = (None, None) if causal and is_only_causal(attention) else bias_and_row_factor(b, attention)
    if bias and bias.dtype != q.dtype:
        q, bias = with_moderate_bias(b, attention, bias)
    form = {"heads": heads, "key_heads": head_count(k), "scale": attention["scale"], "causal": causal}
    form |= {"is_finite": True} if is_finite else {}
    joined = [join_heads(b, one) for one in (q, k, v)]
    mixed, *caches = b.cached_attention(*joined, past_keys, past_values, bias, **form, **storage)
    if "scales" in storage and not is_finite:
        b.require(b.is_all_finite(b.add(k, v)), message="an int8 cache was given a NaN or an infinity")

    def without_spare_room(inner: Builder) -> list[Value]:
        return [inner.gather(cache, inner.iota(cache.shape[2]), axis=2) for cache in caches]

    # These casts only stand for the ops that are replaced, until `_return_codes` takes them away.
    floats = [b.cast(cache, k.dtype) for cache in caches]
    return [
        *floats * (2 if "scales" in storage else 1),
        recomputed_on_nan(b, attention, split_heads_and_mask_rows(b, mixed, heads, factor), without_spare_room),
    ]


def _store_as_codes(module: Module, attention: Op) -> None:
    for joining, scales in zip(_joinings(attention), _scales(attention), strict=True):
        past = joining.operands[0]
        past.type = past.type.with_dtype(torch.int8)
        module.states[past.name] = Stored(module.states[past.name].tensor().to(torch.int8))
        module.states[scales_name(past.name)] = Stored(cache_scales(scales, past))


def _return_codes(entry: EntryPoint, rewriter: Rewriter) -> None:
    """Make each int8 cache itself the next value of its state."""
    casts = (producer(result, "cast") for result in entry.graph.results)
    codes = {
        cast.result: cast.operands[0]
        for cast in casts
        if cast and cast.operands[0].dtype == torch.int8 and producer(cast.operands[0], "cached_attention")
    }
    entry.graph.set_results([codes.get(result, result) for result in entry.graph.results])
    for value in codes:
        assert value.op is not None
        rewriter.erase(value.op)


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
