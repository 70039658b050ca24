"""Follows the positions that a named size counts, such as the rows of a batch, through a graph.

Each value gets a `Layout`, which says where it has those positions. An op takes them along its lanes. What else an op
may do with them is up to the proof that builds on this: the rows of a batch allow nothing, and padding allows a sum
to which it adds zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tracemark.ir import Graph, Op, Symbol, Value, dims
from tracemark.ir.attributes import symbols_in
from tracemark.ir.dims import Dim
from tracemark.ir.lanes import Lane, after_reshape, lanes_of

MOVING = ("reshape", "transpose", "expand", "check_indices")
"""The kinds of op that pass on every element of their one operand."""
INDEXING = ("gather", "gather_elements", "gather_nd", "scatter_nd")

_SHAPE_ATTRIBUTES = {"reshape": "shape", "expand": "shape", "check_indices": "size"}


class Unproved(Exception):
    """The proof stops at this op, or without one at an input or an output."""

    def __init__(self, op: Op | None = None) -> None:
        self.op = op


@dataclass(frozen=True, slots=True)
class Layout:
    strides: Mapping[int, Dim] = field(default_factory=dict)
    """The axes that have the positions, each with the distance between two. It is 1 unless a reshape joined axes."""
    numbers: tuple[int | None, ...] = ()
    """The axis whose positions the value holds the numbers of, as `arange` does. Index tuples have one a part."""


@dataclass(frozen=True, slots=True)
class Track:
    """A lane that the positions take through an op."""

    lane: Lane
    stride: Dim = 1


class Flow(ABC):
    """A walk that raises `Unproved` where it loses the positions. All of the `sizes` are taken to be equal."""

    def __init__(self, sizes: Collection[Symbol]) -> None:
        self.sizes = frozenset(sizes)
        self.layouts: dict[Value, Layout] = {}
        self._counts = [size.dim for size in sizes]

    @abstractmethod
    def admit(self, op: Op, tracks: Sequence[Track], crossed: Mapping[int, Sequence[int]]) -> None:
        """Accept an op or raise. `crossed` has, by operand, the axes with positions that are on none of the tracks."""

    def follow(self, graph: Graph) -> None:
        """Walk an entry point's graph, whose inputs must have the positions as at most one whole axis."""
        for argument in graph.arguments:
            self.place(argument, Layout(dict.fromkeys(self.whole_axes(argument)[:1], 1)), None)
        self._walk(graph)

    def whole_axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if size in self._counts]

    def mentions(self, attribute: object) -> bool:
        return not self.sizes.isdisjoint(symbols_in(attribute))

    def place(self, value: Value, layout: Layout, op: Op | None) -> None:
        """Give a value its layout, which must account for every use of the sizes in its shape."""
        for axis, size in enumerate(value.shape):
            if axis not in layout.strides:
                rests = [size]
            else:
                rests = [dims.exact_quotient(size, count) for count in self._counts]  # type: ignore[misc]
            if all(rest is None or self.mentions(rest) for rest in rests):
                raise Unproved(op)
        self.layouts[value] = layout

    def layout(self, value: Value) -> Layout:
        if value not in self.layouts:
            raise Unproved(value.op)
        return self.layouts[value]

    def _walk(self, graph: Graph) -> list[Layout]:
        for op in graph:
            self.visit(op)
        return list(map(self.layout, graph.results))

    def visit(self, op: Op) -> None:
        if not op.definition.is_pure:
            raise Unproved(op)
        if op.regions:
            self._visit_regions(op)
            return
        layouts = list(map(self.layout, op.operands))
        tracks = list(self.tracks(op, layouts))
        crossed = {
            index: left
            for index, layout in enumerate(layouts)
            if (left := [axis for axis in layout.strides if all(one.lane.operands[index] != axis for one in tracks)])
        }
        for index, result in enumerate(op.results):
            strides = {track.lane.results[index]: track.stride for track in tracks}
            self.place(result, Layout(strides, self._numbers(op, layouts, tracks)), op)
        self.admit(op, tracks, crossed)

    def tracks(self, op: Op, layouts: Sequence[Layout]) -> Iterator[Track]:
        if first := self._first_positions(op, layouts):
            yield first
        elif any(self.mentions(one) for name, one in op.attributes.items() if name != _SHAPE_ATTRIBUTES.get(op.kind)):
            raise Unproved(op)
        if op.kind == "reshape":
            yield from (self._reshaped(op, axis, stride) for axis, stride in layouts[0].strides.items())
        elif op.kind == "expand" or any(layout.strides for layout in layouts):
            for lane in self.lanes(op, layouts):
                paired = zip(layouts, lane.operands, strict=True)
                strides = {layout.strides.get(axis) for layout, axis in paired if axis is not None}
                if len(strides) > 1:
                    raise Unproved(op)
                # An `expand` makes a new axis, whose positions are all alike.
                stride = strides.pop() if strides else 1 if lane.results[0] in self.whole_axes(op.result) else None
                if stride is not None:
                    yield Track(lane, stride)

    def _first_positions(self, op: Op, layouts: Sequence[Layout]) -> Track | None:
        """Return the track of `arange(size)` or of `table[start : start + size]`, which make new positions."""
        if op.kind not in ("range", "slice") or self.mentions(op["start"]):
            return None
        axis = op.attributes.get("axis", 0)
        if axis not in self.whole_axes(op.result):
            return None
        if op.kind == "slice" and axis in layouts[0].strides:
            is_whole = axis in self.whole_axes(op.operands[0]) and op["start"] == 0 and op["step"] == 1
            return Track(Lane((axis,), (axis,))) if is_whole else None
        return Track(Lane((None,) * len(layouts), (axis,)))

    def _reshaped(self, op: Op, axis: int, stride: Dim) -> Track:
        for count in self._counts:
            found = after_reshape(op.operands[0].shape, axis, stride, count, op.result.shape)
            if found and not self.mentions(found[1]):
                return Track(Lane((axis,), (found[0],)), found[1])
        raise Unproved(op)

    def lanes(self, op: Op, layouts: Sequence[Layout]) -> list[Lane]:
        """Return the op's lanes. Indexing with the positions' own numbers, as in `x[arange(size)]`, makes one more."""
        lanes = lanes_of(op)
        for indexed, axis in self.indexed_by_numbers(op):
            if op.kind == "scatter_nd":
                lanes.append(Lane((indexed, axis, axis), (indexed,)))
            else:
                lanes = [replace(one, operands=(indexed, axis)) if one.operands[1] == axis else one for one in lanes]
        return lanes

    def indexed_by_numbers(self, op: Op) -> list[tuple[int, int]]:
        """Return each axis of positions that the op indexes with their numbers, with that axis of the indices."""
        if op.kind not in INDEXING:
            return []
        x, indices = op.operands[:2]
        axes, numbers = indexed_axes(op), self.layouts[indices].numbers
        pairs = zip(axes, numbers, strict=True) if len(axes) == len(numbers) else ()
        return [(indexed, axis) for indexed, axis in pairs if axis is not None and indexed in self.whole_axes(x)]

    def _numbers(self, op: Op, layouts: Sequence[Layout], tracks: Sequence[Track]) -> tuple[int | None, ...]:
        if op.kind == "range":
            return (0,) if tracks and (op["start"], op["step"]) == (0, 1) else ()
        if op.kind in MOVING and len(layouts[0].numbers) == 1:
            (axis,) = (one.lane.results[0] for one in tracks if one.lane.operands == layouts[0].numbers)
            return (axis,) if axis in self.whole_axes(op.result) else ()
        is_tuples = op.kind == "concat" and op["axis"] == op.result.rank - 1
        if is_tuples and any(one.numbers for one in layouts) and all(one.shape[-1] == 1 for one in op.operands):
            return tuple(layout.numbers[0] if layout.numbers else None for layout in layouts)
        return ()

    def _visit_regions(self, op: Op) -> None:
        """Follow a branch or a loop. All positions take the same path, since a 0-d condition has none of its own."""
        if self.mentions(op.attributes.get("length")):
            raise Unproved(op)
        given = list(map(self.layout, op.operands))
        if op.kind == "cond":
            results, others = map(self._walk, op.regions)
        else:
            (body,), is_scan = op.regions, op.kind == "scan"
            for argument, layout in zip(body.arguments, [Layout(), *given] if is_scan else given[1:], strict=True):
                self.place(argument, layout, op)
            ends = self._walk(body)
            stacks = [Layout({axis + 1: one for axis, one in row.strides.items()}) for row in ends[len(given) :]]
            results, others = (ends[: len(given)] + stacks, given + stacks) if is_scan else (ends[1:], given[1:])
            given += ends
        if results != others or any(layout.numbers for layout in (*given, *results)):
            raise Unproved(op)
        for result, layout in zip(op.results, results, strict=True):
            self.place(result, layout, op)


def indexed_axes(op: Op) -> Sequence[int]:
    """Return the axes of its first operand that an op of an `INDEXING` kind picks from."""
    depth = op.operands[1].shape[-1] if op.kind.endswith("_nd") else None
    return range(depth) if isinstance(depth, int) else [op["axis"]]
