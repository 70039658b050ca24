"""Proves that the padding at the end of a row cannot reach an output.

The claim, for every value, is that its elements at real positions depend neither on the padding nor on how much of
it there is. An op that keeps the positions on a lane upholds that. One that reads across them, as a sum or an
attention does, upholds it only if the padding drops out. To tell, each value has bounds for each *zone* of positions.
The mask is 0 in the padding, so a bias that is made from it is the lowest float there, and so its softmax is 0.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from itertools import product
from typing import TypeAlias

import torch

from tracemark.ir import Graph, Op, Symbol, Value
from tracemark.ir.lanes import Lane
from tracemark.ir.matching import PRODUCTS, either_order, producer, uniform_number
from tracemark.passes.rows import intervals
from tracemark.passes.rows.flow import INDEXING, MOVING, Flow, Layout, Track, Unproved, indexed_axes
from tracemark.passes.rows.intervals import ANYTHING, FRACTION, ONE, ORDINARY, ZERO, Interval, hull
from tracemark.signatures.signature import ORDINARY_SIZE, Padding


class Zone(Enum):
    FIRST = auto()
    """The first position, which is real, and is the only one that every row is sure to have."""
    LATER = auto()
    PADDING = auto()


FIRST, LATER, PADDING = Zone
Zones: TypeAlias = Mapping[int, Zone]
"""A zone for some of a value's axes of positions."""
Bounds: TypeAlias = list[tuple[Zones, Interval]]
Operand: TypeAlias = Callable[..., Interval]
"""The bounds of an operand where it meets one element of the result, in a given zone of the crossed axes."""

_VANISHING = 1000
"""A score that is this far below another gets a weight of exactly zero from a softmax, in any dtype."""
_COUNTING = (torch.int32, torch.int64, torch.float32, torch.float64)
_WEIGHTED = (*PRODUCTS, "quantized_gather", "dequantize", "layer_norm", "rms_norm")


class PaddingFlow(Flow):
    def __init__(self, sizes: Collection[Symbol], mask: Value, padding: Padding) -> None:
        super().__init__(sizes)
        self._mask, self._padding = mask, padding
        self._bounds: dict[Value, Bounds] = {}
        self._lengths: dict[Value, float] = {}
        """The values that are the number of real positions, each with the constant that has been added to it."""
        self.dropped = 0
        """The number of ops so far from which the padding dropped out."""

    def prove(self, graph: Graph) -> None:
        """Raise `Unproved` unless padding reaches none of the graph's results."""
        real, marker = self._padding.real, Interval(self._padding.marker, self._padding.marker)
        self._bounds = {one: [({}, intervals.unknown(one.dtype, ORDINARY))] for one in graph.arguments}
        others = self._at(self._mask, {}) if real is None else Interval(real, real)
        self._bounds[self._mask] = [({1: zone}, marker if zone is PADDING else others) for zone in Zone]
        self.follow(graph)
        if any(self.layouts[result].strides for result in graph.results):
            raise Unproved

    def lanes(self, op: Op, layouts: Sequence[Layout]) -> list[Lane]:
        """Add lanes that hold only for the first positions, which is all that is needed here."""
        lanes = super().lanes(op, layouts)
        if op.kind == "attention" and op["causal"] and 2 in self.whole_axes(op.operands[0]):
            lanes.append(Lane((2, None, None), (2,)))
        return lanes

    def tracks(self, op: Op, layouts: Sequence[Layout]) -> Iterator[Track]:
        """Add the axis of a softmax or a running sum, which the result has although the op reads across it."""
        yield from super().tracks(op, layouts)
        if op.kind in ("softmax", "cumsum") and op["axis"] in self.whole_axes(op.result):
            yield Track(Lane((None,), (op["axis"],)))

    def admit(self, op: Op, tracks: Sequence[Track], crossed: Mapping[int, Sequence[int]]) -> None:
        if op.kind == "constant":
            return
        if any(axis not in self.whole_axes(op.operands[index]) for index in crossed for axis in crossed[index]):
            raise Unproved(op)
        found: list[Bounds] = [[] for _ in op.results]
        for zones in product(Zone, repeat=len(tracks)):
            placed = list(zip(tracks, zones, strict=True))
            operands = [partial(self._read, op, index, placed, crossed) for index in range(len(op.operands))]
            for index, result in enumerate(op.results):
                own = {track.lane.results[index]: zone for track, zone in placed}
                bounds = self._across(op, own, operands, crossed) if crossed else self._along(op, result, own, operands)
                if bounds is None and PADDING not in zones:
                    raise Unproved(op)
                found[index].append((own, bounds or intervals.of_result(op, result, [one() for one in operands])))
        self._bounds.update(zip(op.results, found, strict=True))
        self._follow_length(op)
        self.dropped += bool(crossed) and op.kind not in (*INDEXING, "slice", "cumsum", "nan_marks")

    def _follow_length(self, op: Op) -> None:
        if not (op.operands and op.operands[0] in self._lengths and op.results[0].dtype in _COUNTING):
            return
        if op.kind in (*MOVING, "cast"):
            self._lengths[op.result] = self._lengths[op.operands[0]]
        elif op.kind in ("add", "sub") and isinstance(step := uniform_number(op.operands[1]), int | float):
            self._lengths[op.result] = self._lengths[op.operands[0]] + (step if op.kind == "add" else -step)

    def _read(
        self,
        op: Op,
        index: int,
        placed: Sequence[tuple[Track, Zone]],
        crossed: Mapping[int, Sequence[int]],
        zone: Zone | None = None,
    ) -> Interval:
        value = op.operands[index]
        if _is_weight(op, index):
            return ORDINARY
        zones = {axis: one for track, one in placed if (axis := track.lane.operands[index]) is not None}
        axes = crossed.get(index, ()) if zone else ()
        if zone is PADDING and len(axes) > 1:
            return hull(self._at(value, zones | {axis: zone}) for axis in axes)
        return self._at(value, zones | dict.fromkeys(axes, zone or FIRST))

    def _at(self, value: Value, zones: Zones) -> Interval:
        if value not in self._bounds:
            known = intervals.of_constant(value.constant) if value.constant else intervals.unknown(value.dtype)
            self._bounds[value] = [({}, known)]
        bounds = self._bounds[value]
        return hull([one for own, one in bounds if all(zones.get(axis, zone) is zone for axis, zone in own.items())])

    def _along(self, op: Op, result: Value, zones: Zones, operands: Sequence[Operand]) -> Interval:
        """Bound the result of an op that keeps the positions apart."""
        if op.kind == "range" and self.layouts[result].numbers:
            return ZERO if zones[0] is FIRST else Interval(1, ORDINARY_SIZE)
        if op.kind == "equal" and zones and self._tests_for_padding(op):
            return ONE if PADDING in zones.values() else ZERO
        if op.kind == "attention":
            return _attended(op, operands)
        return intervals.of_result(op, result, [one() for one in operands])

    def _tests_for_padding(self, op: Op) -> bool:
        sides = either_order(op)
        return any(_moved(one) is self._mask and uniform_number(other) == self._padding.marker for one, other in sides)

    def _across(
        self, op: Op, zones: Zones, operands: Sequence[Operand], crossed: Mapping[int, Sequence[int]]
    ) -> Interval | None:
        """Bound the result of an op that reads across positions, or return None if the padding may not drop out."""
        x, result = operands[0], op.results[0]
        if op.kind == "attention":
            return self._across_keys(op, zones, operands, crossed)
        if op.kind == "matmul":
            vanishes = len(crossed) == 2 and intervals.product(x(PADDING), operands[1](PADDING)) == ZERO
            return intervals.of_result(op, result, [one() for one in operands]) if vanishes else None
        if list(crossed) != [0]:
            return None
        first, real, padding = x(FIRST), hull([x(FIRST), x(LATER)]) if len(crossed[0]) == 1 else x(), x(PADDING)
        match op.kind:
            case "reduce_sum" if padding == ZERO:
                if real == ONE and len(op["axes"]) == 1 and not zones and result.dtype in _COUNTING:
                    self._lengths[result] = 0
                total = intervals.of_result(op, result, [real])
                return total._replace(low=first.low) if real.low >= 0 and len(op["axes"]) == 1 else total
            case "softmax" if _is_hidden(padding, first):
                is_defined = first.low > -math.inf and real.high < math.inf
                return (ZERO if zones[op["axis"]] is PADDING else FRACTION) if is_defined else ANYTHING
            case "reduce_max" | "argmax" if padding.high <= first.low and padding != ANYTHING:
                return intervals.of_result(op, result, [real])
            case "reduce_min" | "argmin" if padding.low >= first.high and padding != ANYTHING:
                return intervals.of_result(op, result, [real])
            case "nan_marks" if padding.is_tame:
                return ZERO if real.is_tame else ANYTHING
            case "cumsum":
                return intervals.of_result(op, result, [x()])
            case "slice" if (op["start"], op["stop"]) == (0, 1):
                return first
            case "gather" | "gather_elements" | "gather_nd" if self._picks_real_positions(op, crossed[0]):
                return real
        return None

    def _across_keys(
        self, op: Op, zones: Zones, operands: Sequence[Operand], crossed: Mapping[int, Sequence[int]]
    ) -> Interval | None:
        (_, k, v), bias, bounds = operands[:3], _bias(op, operands), _attended(op, operands)
        if zones.get(2) is PADDING:
            return bounds
        keys = {1: [2], 2: [2], 3: [3]}
        if any(keys.get(index) != list(axes) for index, axes in crossed.items()):
            return None
        scores = bias(PADDING)._replace(high=bias(PADDING).high + 2 * ORDINARY_SIZE)
        is_unseen = 2 in zones if op["causal"] else 3 in crossed and _is_hidden(scores, bias(FIRST))
        # A weight of zero does not hide a NaN.
        return bounds if is_unseen and k(PADDING).is_tame and v(PADDING).is_tame else None

    def _picks_real_positions(self, op: Op, axes: Sequence[int]) -> bool:
        indices, indexed = op.operands[1], indexed_axes(op)
        tuples = producer(indices, "concat") if len(indexed) > 1 else None
        parts = tuples.operands if tuples and tuples["axis"] == indices.rank - 1 else [indices]
        by_axis = dict(zip(indexed, parts, strict=True)) if len(parts) == len(indexed) else {}
        return all(axis in by_axis and self._is_real_position(by_axis[axis]) for axis in axes)

    def _is_real_position(self, index: Value) -> bool:
        """Return whether an index is 0, or is the last real position as `mask.sum(1) - 1` gives it."""
        return self._lengths.get(index) == -1 or uniform_number(_moved(index)) == 0


def _is_weight(op: Op, index: int) -> bool:
    """Return whether an operand is a layer's weight, which is too large to be worth reading."""
    is_table = op.kind == "gather" and index == 0 and op.result.dtype.is_floating_point
    return op.operands[index].constant is not None and (op.kind in _WEIGHTED or is_table)


def _moved(value: Value) -> Value:
    """Return the value that this one only rearranges."""
    while op := producer(value, *MOVING):
        value = op.operands[0]
    return value


def _is_hidden(score: Interval, other: Interval) -> bool:
    return score.high == -math.inf or score.high < other.low - _VANISHING


def _bias(op: Op, operands: Sequence[Operand]) -> Operand:
    """Return the bounds of what an attention's mask adds to the scores."""
    if len(operands) < 4:
        return lambda zone=None: ZERO
    if op.operands[3].dtype != torch.bool:
        return operands[3]
    return lambda zone=None: Interval(*(0 if is_seen else -math.inf for is_seen in operands[3](zone)))


def _attended(op: Op, operands: Sequence[Operand]) -> Interval:
    """Bound the result of an attention. It may be NaN for a query that sees no key."""
    bias = _bias(op, operands)
    sees_a_key = op["zero_blind_rows"] or bias(FIRST).low > -math.inf
    is_defined = sees_a_key and bias().high < math.inf and all(one().is_tame for one in operands[:3])
    return ORDINARY if is_defined else ANYTHING
