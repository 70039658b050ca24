"""Fuses attention with the growth of a key-value cache that is state, so that the runtime can append in place.

The kernel's causal form skips the keys that came after a query. The second half of this module proves, from how a mask
is built, that it hides those keys anyway.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import torch

from tracemark.ir import Builder, Dim, EntryPoint, Module, Op, Rewriter, Value, dims
from tracemark.ir.matching import producer, uniform_number
from tracemark.ir.ops.attention import join_heads
from tracemark.ir.ops.attention_kernels import split_heads_and_mask_rows
from tracemark.ir.ops.control_flow import choose
from tracemark.ir.types import with_axis_replaced
from tracemark.passes.fusion.attention import bias_and_row_factor, fits_kernels, head_count, recomputed_on_nan
from tracemark.passes.fusion.biases import with_moderate_bias
from tracemark.signatures.signature import Condition

_FEATURE_MULTIPLE = 8
_DEEPEST_PROOF = 12
_SWAMPING_FILL = -1e30
_LARGEST_BIAS = 1e20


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
            if _fits_cache_kernel(op, dtypes) and (causal or q.shape[0] == 1) and is_checkable:
                _add_conditions(entry, op, tokens, surplus)
                rewriter.fuse([keys.op, values.op, op], op, partial(_attend_to_caches, op, causal))


def has_cache(module: Module) -> bool:
    """Return whether some attention reads both given keys and new ones. Such a model mostly runs on a few rows."""
    ops = [op for graph in module.graphs() for op in graph if op.kind in ("attention", "cached_attention")]
    joinings = (producer(op.operands[1], "concat") for op in ops)
    return any(op.kind == "cached_attention" for op in ops) or any(one and one.operands[0].name for one in joinings)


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


def _attend_to_caches(attention: Op, causal: bool, b: Builder) -> list[Value]:
    q, keys, values = attention.operands[:3]
    assert keys.op is not None and values.op is not None
    (past_keys, k), (past_values, v), heads = keys.op.operands, values.op.operands, head_count(q)
    bias, factor = bias_and_row_factor(b, attention)
    if bias and bias.dtype != q.dtype:
        q, bias = with_moderate_bias(b, attention, bias)
    form = {"heads": heads, "key_heads": head_count(k), "scale": attention["scale"], "causal": causal}
    joined = [join_heads(b, one) for one in (q, k, v)]
    mixed, *caches = b.cached_attention(*joined, past_keys, past_values, bias, **form)
    if causal and q.shape[2] != 1:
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


def _add_conditions(entry: EntryPoint, attention: Op, tokens: Dim, surplus_keys: Dim) -> None:
    """Require at least one token, and as many keys as values.

    The kernel kills the process when it is given no tokens, and takes the keys' length for that of the values.
    """
    reason = f"the cache at {attention.origins[-1].source_location} is appended to in place"
    proven = {f"{tokens} >= 1": dims.at_most(1, tokens), f"{surplus_keys} == 0": surplus_keys == 0}
    known = {one.expression for one in entry.conditions}
    added = [Condition(text, reason) for text, holds in proven.items() if not holds and text not in known]
    entry.conditions = [*entry.conditions, *added]


def _is_causal(attention: Op) -> bool:
    q, _, _, *masks = attention.operands
    return q.shape[2] == 1 or any(
        one.shape[2] == q.shape[2] and one.shape[3] != 1 and _is_causal_mask(one) for one in masks
    )


def _is_causal_mask(mask: Value) -> bool:
    """Return whether leaving out the keys after each query changes no result. The queries are the last keys."""
    queries, keys = mask.shape[2:]
    return _hides(mask, keys - queries, _DEEPEST_PROOF) or _swamps(mask, keys - queries)


def _hides(mask: Value, past: Dim, depth: int, hidden_when: bool = False) -> bool:
    """Return whether the mask is -inf, or `hidden_when` if bool, wherever key position > query position + `past`."""
    op = _beneath_broadcasts(mask).op
    if (reach := _reach(mask, hidden_when)) is not None:
        return dims.at_most(reach, past)
    if op is None or not depth:
        return False
    if op.kind == "logical_not":
        return _hides(op.operands[0], past, depth - 1, not hidden_when)
    if op.kind == ("logical_or" if hidden_when else "logical_and") or (op.kind == "add" and mask.dtype != torch.bool):
        return any(_hides(operand, past, depth - 1, hidden_when) for operand in op.operands)
    if op.kind != "where":
        return False
    condition, *sides = op.operands
    fill = hidden_when if mask.dtype == torch.bool else -math.inf
    filled = [uniform_number(side) == fill for side in sides]
    return any(
        filled[side]
        and (_hides(condition, past, depth - 1, side == 0) or _hides(sides[1 - side], past, depth - 1, hidden_when))
        for side in (0, 1)
    )


def _swamps(mask: Value, past: Dim) -> bool:
    """Return whether a huge negative fill hides the later keys.

    A finite fill hides nothing from a query that sees only the fill, so every query must be known to see itself.
    """
    if not (choice := producer(_beneath_broadcasts(mask), "where")):
        return False
    for side in (1, 2):
        fill = uniform_number(choice.operands[side])
        if isinstance(fill, float) and fill <= _SWAMPING_FILL and _reach(choice.operands[0], side == 1) == past:
            return _is_moderate(choice.operands[3 - side])
    return False


def _is_moderate(bias: Value) -> bool:
    while moved := producer(bias, "reshape", "expand", "transpose", "slice", "gather"):
        bias = moved.operands[0]
    return bias.constant is not None and bool((bias.constant.tensor().abs() < _LARGEST_BIAS).all())


def _beneath_broadcasts(value: Value) -> Value:
    while op := producer(value, "expand", "reshape"):
        if op.kind == "reshape" and op.operands[0].shape[-2:] != value.shape[-2:]:
            break
        value = op.operands[0]
    return value


@dataclass(frozen=True, slots=True)
class _Affine:
    """`per_row * row + per_column * column + offset`, by position on the last two axes."""

    per_row: int
    per_column: int
    offset: Dim

    def plus(self, other: "_Affine", sign: int) -> "_Affine":
        return _Affine(
            self.per_row + sign * other.per_row,
            self.per_column + sign * other.per_column,
            self.offset + sign * other.offset,
        )


def _reach(mask: Value, hidden_when: bool) -> Dim | None:
    """Return `n` if the mask shows exactly the columns up to `row + n`."""
    comparison = producer(_beneath_broadcasts(mask), "less", "less_equal")
    left, right = (_affine(one, _DEEPEST_PROOF) for one in comparison.operands) if comparison else (None, None)
    if not comparison or not left or not right:
        return None
    # A position is shown where `gap` is below 0, or at it too unless the comparison is strict.
    gap = right.plus(left, -1) if hidden_when else left.plus(right, -1)
    is_strict = (comparison.kind == "less") != hidden_when
    return -gap.offset - is_strict if (gap.per_row, gap.per_column) == (-1, 1) else None


def _affine(value: Value, depth: int) -> _Affine | None:
    value = _beneath_broadcasts(value)
    if value.dtype != torch.int64 or value.op is None or not depth:
        return None
    if isinstance(number := uniform_number(value), int):
        return _Affine(0, 0, number)
    op = value.op
    if op.kind == "size":
        return _Affine(0, 0, op["value"])
    if op.kind == "range":
        # A single position is broadcast, and so does not count along with the columns.
        return _Affine(0, 0 if value.shape == (1,) else op["step"], op["start"])
    if op.kind in ("add", "sub"):
        left, right = (_affine(one, depth - 1) for one in op.operands)
        return left.plus(right, 1 if op.kind == "add" else -1) if left and right else None
    if op.kind != "reshape" or op.operands[0].rank > 1 or not (line := _affine(op.operands[0], depth - 1)):
        return None
    if value.shape[-1:] == op.operands[0].shape:
        return line
    return _Affine(line.per_column, 0, line.offset) if value.shape[-2:] == (*op.operands[0].shape, 1) else None
