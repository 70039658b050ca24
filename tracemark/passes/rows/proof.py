"""Finds the batch and the padding mask of each entry point, by trying to prove each likely choice."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tracemark.ir import EntryPoint, Graph, Module, Op, Rewriter, Symbol, Value, dims
from tracemark.ir.lanes import shares_rounding
from tracemark.ir.matching import PRODUCTS, either_order, uniform_number
from tracemark.passes.heads import with_heads_inlined
from tracemark.passes.manager import Pass
from tracemark.passes.rows.flow import MOVING, Unproved
from tracemark.passes.rows.independence import prove_independence
from tracemark.passes.rows.padding import PaddingFlow
from tracemark.signatures.signature import MIXES_PADDING, MIXES_ROWS, Padding, Rows

_STARTING_AN_OP, _READING_A_WEIGHT, _WRITING_AN_ELEMENT = 400_000, 16, 20
"""What each of these costs, in multiply-adds."""


def prove_rows(module: Module, rewriter: Rewriter) -> None:
    """Give each entry point and head what can be proved of its rows. The op that stops a proof gets a note."""
    for name, entry in with_heads_inlined(module).entry_points.items():
        has_state = any(output.updates for output in entry.outputs) or module.states.keys() & entry.input_names
        rows = None if has_state else _rows(entry, rewriter)
        if name in module.heads:
            module.heads[name] = replace(module.heads[name], rows=rows)
        else:
            entry.rows = rows


PROVE_ROWS = Pass("prove-rows", prove_rows)


def _rows(entry: EntryPoint, rewriter: Rewriter) -> Rows | None:
    stops: list[Op | None] = []
    for sizes in (one for axis in entry.graph.results[0].shape for one in _choices_of_size(entry, axis)):
        try:
            prove_independence(entry.graph, sizes)
        except Unproved as stop:
            stops.append(stop.op)
            continue
        is_isolated = not any(map(shares_rounding, entry.graph.walk()))
        return Rows(tuple(size.name for size in sizes), is_isolated, _padding(entry, sizes, rewriter))
    _note_furthest(entry, stops, MIXES_ROWS, rewriter)
    return None


def _padding(entry: EntryPoint, rows: list[Symbol], rewriter: Rewriter) -> Padding | None:
    stops: list[Op | None] = []
    given = {size for result in entry.graph.results for axis in result.shape for size in dims.symbols(axis)}
    for mask in (one for one in entry.graph.arguments if one.rank == 2 and dims.as_atom(one.shape[0]) in rows):
        for sizes in (one for one in _choices_of_size(entry, mask.shape[1]) if given.isdisjoint(one)):
            for marker, real in _markings(mask):
                padding = Padding(tuple(size.name for size in sizes), mask.name, marker, real)
                flow = PaddingFlow(sizes, mask, padding)
                try:
                    flow.prove(entry.graph)
                except Unproved as stop:
                    stops += [stop.op] * bool(flow.dropped)
                    continue
                # Without that, as when only the first position is read, this input is no mask at all.
                if flow.dropped:
                    return replace(padding, call_cost=_call_cost(entry.graph, flow))
    _note_furthest(entry, stops, MIXES_PADDING, rewriter)
    return None


def _call_cost(graph: Graph, flow: PaddingFlow) -> int:
    """Estimate the positions that take as long as a call does without any, in multiply-adds on a CPU."""
    fixed = each = 0
    for op in graph.walk():
        weights = sum(one.constant.numel for one in op.operands if one.constant and op.kind in PRODUCTS)
        fixed += _STARTING_AN_OP + _READING_A_WEIGHT * weights
        for result in (one for one in op.results if flow.layout(one).strides and op.kind not in MOVING):
            widths = (size for size in result.shape if isinstance(size, int))
            each += weights + _WRITING_AN_ELEMENT * math.prod(widths)
    return fixed // max(each, 1)


def _choices_of_size(entry: EntryPoint, axis: dims.Dim) -> Iterator[list[Symbol]]:
    """Yield the size of an input's axis, and then with it those of the same place and example in other inputs."""
    sizes = [(place, dims.as_atom(one)) for given in entry.graph.arguments for place, one in enumerate(given.shape)]
    named = [(place, size) for place, size in sizes if isinstance(size, Symbol)]
    for place, size in [one for one in named if one[1].dim == axis][:1]:
        yield [size]
        alike = dict.fromkeys(other for there, other in named if there == place and other.example == size.example)
        if len(alike) > 1:
            yield list(alike)


def _markings(mask: Value) -> Iterator[tuple[int, int | None]]:
    """Yield the values that may mark padding in an input, each with the value of the other positions."""
    yield from ((int(number), None) for number in dict.fromkeys(_compared_with(mask)) if number % 1 == 0)
    yield from ((0, 1), (1, 0))


def _compared_with(value: Value) -> Iterator[float]:
    for user in (one for one in value.users if isinstance(one, Op)):
        if user.kind in MOVING:
            yield from _compared_with(user.result)
        elif user.kind == "equal":
            numbers = (uniform_number(other) for one, other in either_order(user) if one is value)
            yield from (number for number in numbers if isinstance(number, int | float))


def _note_furthest(entry: EntryPoint, stops: list[Op | None], key: str, rewriter: Rewriter) -> None:
    for op in [op for op in entry.graph.walk() if op in stops][-1:]:
        rewriter.note(op, **{key: entry.name})
