"""Computes only the positions that are read, by moving a *pick*, such as `h[:, 0]`, ahead of the layers before it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tracemark.debuginfo.labels import with_window
from tracemark.ir import Builder, Module, Op, Rewriter, Value, dims
from tracemark.ir.dims import Dim
from tracemark.ir.lanes import after_reshape, lanes_of
from tracemark.ir.matching import PRODUCTS, producer, uniform_number
from tracemark.ir.types import is_integer, with_axis_replaced

_FALLIBLE = ("check_indices", "gather", "gather_elements", "gather_nd", "quantized_gather")
"""The kinds of op that may fail at a position which is not read, as eager would, and so must compute them all."""


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a tensor has the positions, and for a pick that differs by row, the rows. Each is an axis and a stride."""

    positions: tuple[int, Dim]
    rows: tuple[int, Dim] | None = None


@dataclass(frozen=True, slots=True)
class _Pick:
    op: Op
    place: _Place
    count: int
    take: Callable[[Builder, Value, _Place], Value]
    """Picks the same positions of another tensor, and keeps their axis."""
    start: Dim | None = None
    """The first position, if they are neighbours and the same in every row."""

    @property
    def total(self) -> Dim:
        return self.op.operands[0].shape[self.place.positions[0]]

    @property
    def batch(self) -> Dim:
        return self.op.operands[0].shape[0]


_Needs: TypeAlias = list[_Place | None]
"""What an op reads of each operand, where None is all of it."""


def pick_early(module: Module, rewriter: Rewriter) -> None:
    """Pick positions before the layers that work on each position separately, if nothing reads their other results.

    Before:
        hidden = linear(x, w)
        active = relu(hidden)
        y = slice(active, axis=1, start=0, stop=1, step=1)
    After:
        first = slice(x, axis=1, start=0, stop=1, step=1)
        hidden = linear(first, w)
        y = relu(hidden)
    """
    for entry in module.entry_points.values():
        # The kernels that append to a cache take a query for each new key.
        keeps_queries = any(output.updates for output in entry.outputs)
        for op in reversed(list(entry.graph.walk())):
            if op.graph and (pick := _as_pick(op)) and (needs := _narrowable(pick, keeps_queries)):
                _narrow(pick, needs, rewriter)


def _as_pick(op: Op) -> _Pick | None:
    """Describe an op that keeps a few positions of one axis: at most half, or a fixed number of a dynamic one."""
    pick = None
    if op.kind == "slice" and isinstance(count := op.result.shape[op["axis"]], int):
        pick = _Pick(op, _Place((op["axis"], 1)), count, partial(_slice, op), op["start"] if op["step"] == 1 else None)
    elif op.kind == "gather" and isinstance(count := op.operands[1].type.numel, int):
        start = uniform_number(op.operands[1]) if count == 1 else None
        take = partial(_gather, op.operands[1])
        pick = _Pick(op, _Place((op["axis"], 1)), count, take, start if isinstance(start, int) else None)
    elif indices := _index_of_each_row(op):
        pick = _Pick(op, _Place((1, 1), (0, 1)), 1, partial(_gather_by_row, indices))
    return pick if pick and pick.count and not dims.at_most(pick.total, 2 * pick.count - 1) else None


def _index_of_each_row(op: Op) -> Value | None:
    """Return `i` if the op is `h[arange(batch), i]`, or `h.gather(1, i[:, None, None].expand(-1, 1, features))`."""
    if op.kind not in ("gather_nd", "gather_elements") or op.operands[0].rank < 2:
        return None
    x, indices = op.operands
    if op.kind == "gather_elements":
        source = inner.operands[0] if (inner := producer(indices, "expand")) else indices
        is_by_row = source.shape == (x.shape[0], *[1] * (x.rank - 1))
        return source if is_by_row and op["axis"] == 1 and op.result.type == x.type.with_axis(1, 1) else None
    pairs = producer(indices, "concat")
    if not pairs or [one.shape for one in pairs.operands] != [(x.shape[0], 1)] * 2 or pairs["axis"] != 1:
        return None
    rows = pairs.operands[0]
    while moved := producer(rows, "reshape", "check_indices"):
        rows = moved.operands[0]
    numbers = producer(rows, "range")
    return pairs.operands[1] if numbers and (numbers["start"], numbers["step"]) == (0, 1) else None


def _slice(op: Op, b: Builder, x: Value, place: _Place) -> Value:
    return b.slice(x, place.positions[0], op["start"], op["stop"], op["step"])


def _gather(indices: Value, b: Builder, x: Value, place: _Place) -> Value:
    return b.build("gather", x, b.flatten(indices), axis=place.positions[0]).result


def _gather_by_row(indices: Value, b: Builder, x: Value, place: _Place) -> Value:
    assert place.rows is not None
    (axis, _), (row_axis, _), batch = place.positions, place.rows, indices.shape[0]
    x = b.expand(x, with_axis_replaced(x.shape, row_axis, batch))
    aligned = b.reshape(indices, with_axis_replaced((1,) * x.rank, row_axis, batch))
    return b.build("gather_elements", x, b.expand(aligned, with_axis_replaced(x.shape, axis, 1)), axis=axis).result


def _narrowable(pick: _Pick, keeps_queries: bool) -> dict[Op, _Needs]:
    """Return the ops of which only the picked positions are read, readers first. There are none if it gains little."""
    found: dict[Op, _Needs] = {pick.op: [pick.place, *[None] * (len(pick.op.operands) - 1)]}
    pending = [pick.op.operands[0]]
    while pending:
        value = pending.pop()
        if (op := value.op) is None or op in found or not all(user in found for user in value.users):
            continue
        is_free = (
            op.graph is pick.op.graph and _may_skip_positions(op) and not (keeps_queries and op.kind == "attention")
        )
        place, *others = _places_read(value, found)
        if is_free and place and not others and (needs := _needs_of(op, place, pick)):
            found[op] = needs
            pending += op.operands
    is_worthwhile = any(op.kind in (*PRODUCTS, "attention") for op in found)
    # Without an entrance, nothing would be left to fail on an index that is out of range.
    can_take = {_can_take(pick, *one) for one in _entrances(found)}
    return found if is_worthwhile and can_take == {True} else {}


def _may_skip_positions(op: Op) -> bool:
    divides_integers = op.kind in ("div", "remainder") and is_integer(op.result.dtype)
    return len(op.results) == 1 and op.kind not in _FALLIBLE and not divides_integers


def _places_read(value: Value, found: dict[Op, _Needs]) -> set[_Place | None]:
    readers = (user for user in value.users if isinstance(user, Op))
    return {place for op in readers for one, place in zip(op.operands, found[op], strict=True) if one is value}


def _needs_of(op: Op, place: _Place, pick: _Pick) -> _Needs | None:
    """Return what the op reads of each operand to give a place of its result, or None if it reads across positions."""
    positions = _traced_back(op, place.positions, pick.total)
    if positions is None or place.rows is None:
        return None if positions is None else [_Place(one) if one else None for one in positions]
    rows = _traced_back(op, place.rows, pick.batch)
    if rows is None or (op.result.shape[place.rows[0]] == 1 and pick.batch != 1):
        return None
    needs: _Needs = []
    for operand, own, row in zip(op.operands, positions, rows, strict=True):
        if own and not row:
            # A tensor that all rows share, such as a causal mask, gets its rows on the axis that broadcasts.
            axis, stride = place.rows
            if operand.rank != op.result.rank or operand.shape[axis] != 1 or stride != 1 or op.kind == "matmul":
                return None
            row = axis, stride
        needs.append(own and _Place(own, row))
    return needs


def _traced_back(op: Op, at: tuple[int, Dim], count: Dim) -> list[tuple[int, Dim] | None] | None:
    axis, stride = at
    if op.kind == "reshape":
        source = after_reshape(op.result.shape, axis, stride, count, op.operands[0].shape)
        return source and [source]
    lane = next((one for one in lanes_of(op) if one.results == (axis,)), None)
    return [None if own is None else (own, stride) for own in lane.operands] if lane else None


def _entrances(found: dict[Op, _Needs]) -> Iterator[tuple[Value, _Place]]:
    """Yield the values from which the positions are to be picked instead."""
    for op, needs in found.items():
        yield from (
            (one, place) for one, place in zip(op.operands, needs, strict=True) if place and one.op not in found
        )


def _can_take(pick: _Pick, value: Value, place: _Place) -> bool:
    has_rows = place.rows is None or value.shape[place.rows[0]] in (1, pick.batch)
    return has_rows and value.shape[place.positions[0]] == pick.total


def _narrow(pick: _Pick, found: dict[Op, _Needs], rewriter: Rewriter) -> None:
    narrow: dict[tuple[Value, _Place | None], Value] = {}

    def take(b: Builder) -> None:
        for value, place in dict.fromkeys(_entrances(found)):
            narrow[value, place] = pick.take(b, value, place)

    def compute(op: Op, b: Builder) -> None:
        (place,) = _places_read(op.result, found)
        assert place is not None
        (axis, _), attributes = place.positions, dict(op.attributes)
        if "shape" in attributes:
            shape = list(op["shape"])
            shape[axis] = shape[axis] // pick.total * pick.count
            attributes["shape"] = shape
        operands = [narrow.get(one, one[0]) for one in zip(op.operands, found[op], strict=True)]
        narrow[op.result, place] = result = b.build(op.kind, *operands, **attributes).result
        if (start := _plain_start(pick)) is not None and op.result.shape[axis] == pick.total:
            result.holds = [with_window(label, axis, start) for label in op.result.holds]

    def finish(b: Builder) -> Value:
        return b.reshape(narrow[pick.op.operands[0], pick.place], pick.op.result.shape)

    steps = [(op, partial(compute, op)) for op in reversed(found) if op is not pick.op]
    rewriter.recompute(pick.op, [(pick.op, take), *steps], finish)


def _plain_start(pick: _Pick) -> int | None:
    """Return the first picked position as a Python index, which counts from the end if it is negative."""
    starts = () if pick.start is None else (pick.start, pick.start - pick.total)
    return next((start for start in starts if isinstance(start, int)), None)
