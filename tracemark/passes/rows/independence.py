"""Proves that each row of a batch gives the same outputs in any company.

That holds if every op keeps the rows on a lane, and nothing depends on how many there are or on a row's number. A
check, such as `assert (x > 0).all()`, may look at all rows, so long as it passes just when each row would alone.
"""

from collections.abc import Collection, Mapping, Sequence

import torch

from tracemark.ir import Graph, Op, Symbol, Value
from tracemark.ir.matching import producer, uniform_number
from tracemark.passes.rows.flow import Flow, Track, Unproved


def prove_independence(graph: Graph, sizes: Collection[Symbol]) -> None:
    """Raise `Unproved` unless the rows that these sizes count are independent, and are one axis of every output."""
    flow = _RowFlow(sizes, graph)
    flow.follow(graph)
    for result in graph.results:
        layout = flow.layout(result)
        if layout.numbers or len(layout.strides) != 1 or list(layout.strides) != flow.whole_axes(result):
            raise Unproved(result.op)


class _RowFlow(Flow):
    def __init__(self, sizes: Collection[Symbol], graph: Graph) -> None:
        super().__init__(sizes)
        self._summaries: dict[Op, Sequence[Value]] = {}
        """The ops that sum up all rows for a check, each with the operands that must still be independent."""
        for check in (op for op in graph.walk() if op.kind == "require"):
            if summary := _summary(check.operands[0], least=True):
                self._summaries |= summary | {check: ()}

    def visit(self, op: Op) -> None:
        # The results of a summary get no layout, so the proof fails if anything but the check reads them.
        if op not in self._summaries or not any(map(self._has_rows, op.operands)):
            super().visit(op)
        elif any(self.layout(one).numbers for one in self._summaries[op]):
            raise Unproved(op)

    def _has_rows(self, value: Value) -> bool:
        return value not in self.layouts or bool(self.layouts[value].strides)

    def admit(self, op: Op, tracks: Sequence[Track], crossed: Mapping[int, Sequence[int]]) -> None:
        is_new = op.kind != "expand" and any(set(track.lane.operands) <= {None} for track in tracks)
        numbers = sum(axis is not None for one in op.operands for axis in self.layouts[one].numbers)
        numbers_given = sum(axis is not None for one in op.results for axis in self.layouts[one].numbers)
        # A row's number may only be passed on, until it picks that very row.
        if crossed or numbers + is_new != numbers_given + len(self.indexed_by_numbers(op)):
            raise Unproved(op)


def _summary(value: Value, least: bool) -> dict[Op, Sequence[Value]]:
    """Return the ops by which a value is the `least` or else the greatest of what it would be for each row alone.

    The answer is empty if it is no such thing. A condition that is the least passes only if every row passes.
    """
    if (op := value.op) is None:
        return {}
    first, last = op.operands[0] if op.operands else value, op.operands[-1] if op.operands else value
    if op.kind == ("reduce_min" if least else "reduce_max"):
        return (inner := _summary(first, least)) | {op: () if inner else (first,)}
    if op.kind == "nan_marks" and not least:
        return {op: (first,)}
    options: list[tuple[Value, bool]] = []
    if op.kind == "reshape" or (op.kind == "cast" and _keeps_order(first, value)):
        options = [(first, least)]
    elif op.kind == "logical_not":
        options = [(first, not least)]
    elif op.kind in ("less", "less_equal") and (least or not first.dtype.is_floating_point or _is_truth(first, last)):
        # A NaN wins every extreme and fails every comparison, so it acts as the least.
        options = [(one, way) for one, way, other in ((last, least, first), (first, not least, last)) if _fixed(other)]
    elif op.kind == "equal" and uniform_number(last) == 0 and (_is_truth(first, last) or _is_mark(first)):
        options = [(first, not least)]
    return next((inner | {op: ()} for one, way in options if (inner := _summary(one, way))), {})


def _fixed(value: Value) -> bool:
    return value.constant is not None


def _is_truth(*compared: Value) -> bool:
    """Return whether each value is a constant, or holds only the zeros and ones of a bool."""

    def source(value: Value) -> Value:
        while value.dtype != torch.bool and (op := producer(value, "reshape", "cast", "reduce_min", "reduce_max")):
            value = op.operands[0]
        return value

    return all(_fixed(one) or source(one).dtype == torch.bool for one in compared)


def _is_mark(value: Value) -> bool:
    """Return whether a value is NaN if any that it sums up is not finite, and zero otherwise."""
    reshape = producer(value, "reshape")
    return producer(reshape.operands[0] if reshape else value, "nan_marks") is not None


def _keeps_order(x: Value, cast: Value) -> bool:
    return _is_truth(x) or torch.promote_types(x.dtype, cast.dtype) == cast.dtype
