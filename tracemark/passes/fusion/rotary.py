"""Recognises rotary embedding written by hand: in halves or in neighbouring pairs, on all features or on some."""

from dataclasses import dataclass
from itertools import product

import torch

from tracemark.ir import Builder, Dim, Op, Rules, Value
from tracemark.ir.constants import same_bytes
from tracemark.ir.matching import either_order, producer, single_use_producer
from tracemark.ir.ops.attention import join_heads, split_heads

RULES = Rules()

_LONGEST_PROOF = 64


@dataclass(frozen=True, slots=True)
class _Span:
    """`base[..., start:stop:step]`."""

    base: Value
    start: Dim
    stop: Dim
    step: int = 1

    @staticmethod
    def of(value: Value) -> "_Span":
        part = producer(value, "slice")
        if part and part["axis"] == value.rank - 1:
            return _Span(part.operands[0], part["start"], part["stop"], part["step"])
        return _Span(value, 0, value.shape[-1])


@dataclass(frozen=True, slots=True)
class _Rotation:
    x: _Span
    cos: Value
    sin: Value
    interleaved: bool


@RULES.on("add")
def recognize_rotation(b: Builder, op: Op) -> Value | None:
    """Replace `x * cos + rotate_half(x) * sin` with one op, if the tables provably hold each angle twice.

    Before, where `first` and `second` are the halves of `x`:
        negated = neg(second)
        turned = concat(negated, first, axis=3)
        straight = mul(x, cosines)
        across = mul(turned, sines)
        y = add(straight, across)
    After, between ops that join and split the heads and take half of each table:
        y = rotary_embedding(x, cosines, sines, heads=2, interleaved=False)
    """
    rotation = _by_full_tables(op)
    if not rotation or any(isinstance(user, Op) and _rejoined(user) for user in op.result.users):
        return None
    return _build(b, rotation, rotation.x.stop)


@RULES.on("concat")
def recognize_joined_rotation(b: Builder, op: Op) -> Value | None:
    """Replace a rotation that ends in a `concat`: of its two halves, or of rotated features and the rest."""
    found = _rejoined(op)
    return _build(b, *found) if found else None


def _rejoined(joining: Op) -> tuple[_Rotation, Dim] | None:
    if joining.kind != "concat" or joining["axis"] != joining.result.rank - 1 or len(joining.operands) < 2:
        return None
    total = single_use_producer(joining.operands[0], "add")
    rotation = _by_full_tables(total) if total else _by_halves(*joining.operands[:2])
    stop = rotation and _end_of_rest(rotation, joining.operands[1 if total else 2 :])
    return (rotation, stop) if rotation and stop else None


def _end_of_rest(rotation: _Rotation, rest: tuple[Value, ...]) -> Dim | None:
    """Return where the features put after the rotated ones end, if they are the very ones that followed them."""
    if not rest:
        return rotation.x.stop
    span = _Span.of(rest[0])
    return span.stop if len(rest) == 1 and span == _Span(rotation.x.base, rotation.x.stop, span.stop) else None


def _by_full_tables(total: Op) -> _Rotation | None:
    """Match `x * cos + turned(x) * sin`, where the tables hold each angle twice."""
    for kept, crossed in either_order(total):
        straight, across = single_use_producer(kept, "mul"), single_use_producer(crossed, "mul")
        if not straight or not across:
            return None
        for (x, cos), (turned, sin) in product(either_order(straight), either_order(across)):
            if not (members := _members(turned)) or x.shape != total.result.shape or _whole(*members) != _Span.of(x):
                continue
            if all(one.shape[-1:] == x.shape[-1:] and _repeats_each_angle(one, members[2]) for one in (cos, sin)):
                return _Rotation(_Span.of(x), cos, sin, members[2])
    return None


def _by_halves(lower: Value, upper: Value) -> _Rotation | None:
    """Match `first * cos - second * sin` and `second * cos + first * sin`."""
    sums = _products(upper, "add")
    for first, cos, second, sin in _products(lower, "sub"):
        is_per_pair = cos.shape[-1:] == sin.shape[-1:] == first.shape[-1:] and first.shape == lower.shape
        if is_per_pair and (second, cos, first, sin) in sums and (x := _whole(first, second, False)):
            return _Rotation(x, cos, sin, False)
    return None


def _members(turned: Value) -> tuple[Value, Value, bool] | None:
    """Return `(first, second, interleaved)` if `turned` has `-second` and then `first`, for each pair."""
    flattening = single_use_producer(turned, "reshape")
    joining = single_use_producer(flattening.operands[0] if flattening else turned, "concat")
    if not joining or len(joining.operands) != 2 or joining["axis"] != joining.result.rank - 1:
        return None
    negated, first = joining.operands
    if flattening:
        columns = [producer(one, "reshape") for one in joining.operands]
        if not (columns[0] and columns[1]) or any(one.shape[:-2] != turned.shape[:-1] for one in joining.operands):
            return None
        negated, first = columns[0].operands[0], columns[1].operands[0]
        if any(one.shape != (*first.shape, 1) for one in joining.operands):
            return None
    negation = producer(negated, "neg")
    return (first, negation.operands[0], bool(flattening)) if negation else None


def _whole(first: Value, second: Value, interleaved: bool) -> _Span | None:
    """Return the span that the two are the halves of, or the even and odd features of."""
    if first.shape != second.shape:
        return None
    one, other = _Span.of(first), _Span.of(second)
    pairs = first.shape[-1]
    follows = other.start == one.start + (1 if interleaved else pairs) and one.step == other.step == 1 + interleaved
    return _Span(one.base, one.start, one.start + 2 * pairs) if follows and one.base is other.base else None


def _products(value: Value, kind: str) -> list[tuple[Value, Value, Value, Value]]:
    """List the ways to read the value as `a * b + c * d`, or as `a * b - c * d` if `kind` is "sub"."""
    combined = single_use_producer(value, kind)
    readings = (list(either_order(combined)) if kind == "add" else [combined.operands]) if combined else []
    factors = [(single_use_producer(left, "mul"), single_use_producer(right, "mul")) for left, right in readings]
    return [
        (*ab, *cd) for one, other in factors if one and other for ab, cd in product(*map(either_order, (one, other)))
    ]


def _build(b: Builder, rotation: _Rotation, stop: Dim) -> Value | None:
    """Build the `rotary_embedding` of the features up to `stop`, which include any that pass through."""
    span, tables = rotation.x, (rotation.cos, rotation.sin)
    if span.base.rank != 4 or span.base.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    x, (cos, sin) = b.slice(span.base, 3, span.start, stop), (b.with_rank(one, 4) for one in tables)
    shared = [axis for axis in (1, 2) if cos.shape[axis] == sin.shape[axis] == 1 and isinstance(x.shape[axis], int)]
    pairs = (span.stop - span.start) // 2
    if not shared or not isinstance(x.shape[3], int) or not isinstance(pairs, int) or not pairs:
        return None
    x = b.swap_axes(x, 1, shared[0])
    batch, heads, length, _ = x.shape
    if not isinstance(heads, int) or not heads:
        return None

    def once(table: Value) -> Value:
        table = b.reshape(table, (table.shape[0], table.shape[3 - shared[0]], table.shape[3]))
        if table.shape[2] != pairs:
            table = b.slice(table, 2, 0, 2 * pairs, 2) if rotation.interleaved else b.slice(table, 2, 0, pairs)
        return b.expand(table, (batch, length, pairs))

    rotated = b.rotary_embedding(join_heads(b, x), once(cos), once(sin), heads=heads, interleaved=rotation.interleaved)
    return b.swap_axes(split_heads(b, rotated, heads), 1, shared[0])


def _repeats_each_angle(table: Value, interleaved: bool) -> bool:
    """Return whether the last axis provably holds each angle twice: in neighbours if `interleaved`, else in halves."""
    pending = [table]
    for _ in range(_LONGEST_PROOF):
        if not pending:
            return True
        value = pending.pop()
        if value.shape[-1:] in ((), (1,)) or _is_doubled(value, interleaved):
            continue
        sources = _row_sources(value.op) if value.op and len(value.op.results) == 1 else None
        if sources is None:
            return False
        pending += sources
    return False


def _is_doubled(value: Value, interleaved: bool) -> bool:
    if value.constant:
        table = value.constant.tensor()
        return same_bytes(*((table[..., ::2], table[..., 1::2]) if interleaved else table.tensor_split(2, -1)))
    if not interleaved:
        joining = producer(value, "concat")
        return bool(joining and joining["axis"] == value.rank - 1 and joining.operands == joining.operands[:1] * 2)
    flattening = producer(value, "reshape")
    copying = flattening and producer(flattening.operands[0], "expand", "concat")
    if not copying or copying.result.shape[-1] != 2 or value.shape[-1] % 2 != 0:
        return False
    return copying.operands[0].shape[-1:] == (1,) and len(set(copying.operands)) == 1


def _row_sources(op: Op) -> list[Value] | None:
    """Return the operands, if the op treats all positions on the last axis alike and keeps them in their places."""
    if op.definition.elementwise and op.definition.is_pure:
        return list(op.operands)
    if not op.operands or not op.operands[0].rank:
        return list(op.operands) if op.kind == "expand" else None
    x = op.operands[0]
    keeps_rows = (
        op.kind == "expand"
        or (op.kind == "reshape" and x.shape[-1] == op.result.shape[-1])
        or (op.kind == "transpose" and op["perm"][-1] == x.rank - 1)
        or (op.kind in ("slice", "gather") and op["axis"] != x.rank - 1)
    )
    return [x] if keeps_rows else None
