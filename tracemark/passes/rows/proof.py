"""Finds the batch and the padding mask of each entry point, by trying to prove each likely choice."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from tracemark.ir import EntryPoint, Module, Op, Rewriter, Symbol, Value, dims
from tracemark.ir.attributes import symbols_in
from tracemark.ir.lanes import shares_rounding
from tracemark.ir.matching import PRODUCTS, uniform_number
from tracemark.passes.heads import with_heads_inlined
from tracemark.passes.manager import Pass
from tracemark.passes.rows.flow import INDEXING, MOVING, Unproved
from tracemark.passes.rows.independence import prove_independence
from tracemark.passes.rows.padding import PaddingFlow
from tracemark.signatures.signature import MIXES_PADDING, MIXES_ROWS, ORDINARY_SIZE, Padding, Rows

_STARTING_AN_OP, _READING_A_WEIGHT, _WRITING_AN_ELEMENT = 400_000, 16, 20
"""What each of these costs, in multiply-adds."""
_HIGHEST_COST = 2**32


_Stops: TypeAlias = dict[str, list[Op | None]]
"""The ops at which attempts at a proof have failed, by the key of the note for the one that got furthest."""


def prove_rows(module: Module, rewriter: Rewriter) -> None:
    """Give each entry point and head what can be proved of its rows. The op that stops a proof gets a note."""
    for name, entry in with_heads_inlined(module).entry_points.items():
        if any(output.updates for output in entry.outputs) or module.states.keys() & entry.input_names:
            continue
        stops: _Stops = {MIXES_ROWS: [], MIXES_PADDING: []}
        rows = _rows(entry, stops)
        if head := module.heads.get(name):
            module.heads[name] = replace(head, rows=rows)
        else:
            entry.rows = rows
        if not (rows and rows.padding):
            key, own = (
                MIXES_PADDING if rows else MIXES_ROWS,
                [module.entry_points[head.base], head.part] if head else [entry],
            )
            _note_furthest(own, stops[key], key, name, rewriter)


PROVE_ROWS = Pass("prove-rows", prove_rows)


def _rows(entry: EntryPoint, stops: _Stops) -> Rows | None:
    first = entry.graph.results[0]
    choices = [one for axis in first.shape for one in _choices_of_size(entry, axis)]
    if not choices and not all(isinstance(size, int) for size in first.shape):
        stops[MIXES_ROWS].append(first.op)
    for sizes in choices:
        try:
            prove_independence(entry.graph, sizes)
        except Unproved as stop:
            stops[MIXES_ROWS].append(stop.op)
            continue
        is_isolated = not any(map(shares_rounding, entry.graph.walk()))
        rows = Rows(tuple(size.name for size in sizes), is_isolated, _padding(entry, sizes, stops[MIXES_PADDING]))
        return replace(rows, call_cost=_call_cost(entry, rows))
    return None


def _padding(entry: EntryPoint, rows: list[Symbol], stops: list[Op | None]) -> Padding | None:
    for mask in (one for one in entry.graph.arguments if one.rank == 2 and dims.as_atom(one.shape[0]) in rows):
        # Only a likely mask is worth telling the user about.
        is_likely = not mask.dtype.is_floating_point and not any(op.kind in INDEXING for op in _readers(mask))
        for sizes in _choices_of_size(entry, mask.shape[1]):
            if holding := [one.op for one in entry.graph.results if set(sizes) & set(symbols_in(one.type))]:
                stops += holding[:1] * is_likely
                continue
            for marker, real in _markings(mask):
                padding = Padding(tuple(size.name for size in sizes), mask.name, marker, real)
                flow = PaddingFlow(sizes, mask, padding)
                try:
                    flow.prove(entry.graph)
                except Unproved as stop:
                    stops += [stop.op] * bool(is_likely or flow.dropped)
                    continue
                # Without that, as when only the first position is read, this input is no mask at all.
                if flow.dropped:
                    return padding
    return None


def _call_cost(entry: EntryPoint, rows: Rows) -> int:
    """Estimate how many elements of an input take as long as a call does without any, at the example's sizes."""
    measured = entry.graph.arguments[entry.input_names.index(rows.measured_input(entry.signature()).name)]
    equal = {name: one.sizes[0] for one in (rows, rows.padding) if one for name in one.sizes}

    def sizes(value: Value) -> set[str]:
        return {equal.get(size.name, size.name) for size in symbols_in(value.type)}

    fixed = varying = 0
    for op in (op for op in entry.graph.walk() if op.results and op.kind not in ("constant", *MOVING)):
        result = op.results[0]
        weights = max((one.constant.numel for one in op.operands if one.constant and op.kind in PRODUCTS), default=0)
        fixed += _STARTING_AN_OP + _READING_A_WEIGHT * weights
        # What does not grow with every axis of the input is left out, which errs towards fewer calls.
        if sizes(measured) <= sizes(result):
            channels = dims.example(result.shape[1 if "conv" in op.kind and weights else -1])
            varying += (dims.example(result.type.numel) or 0) * (_WRITING_AN_ELEMENT + weights // (channels or 1))
    return min(fixed * (dims.example(measured.type.numel) or 1) // max(varying, 1), _HIGHEST_COST)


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
    numbers = dict.fromkeys(_compared_with(mask))
    yield from ((int(number), None) for number in numbers if abs(number) <= ORDINARY_SIZE and number % 1 == 0)
    yield from ((0, 1), (1, 0))


def _compared_with(value: Value) -> Iterator[float]:
    for op in (one for one in _readers(value) if one.kind == "equal"):
        yield from (number for number in map(uniform_number, op.operands) if isinstance(number, int | float))


def _readers(value: Value) -> Iterator[Op]:
    """Yield the ops that read a value, looking past those that only rearrange it."""
    for user in (one for one in value.users if isinstance(one, Op)):
        yield from _readers(user.result) if user.kind in MOVING else [user]


def _note_furthest(graphs: list[EntryPoint], stops: list[Op | None], key: str, name: str, rewriter: Rewriter) -> None:
    """Add an entry point's name to a note on the last of the ops. A head was proved on copies, which share origins."""
    wanted = {(stop.kind, id(stop.lineage)) for stop in stops if stop}
    for op in [op for one in graphs for op in one.graph.walk() if (op.kind, id(op.lineage)) in wanted][-1:]:
        rewriter.note(op, **{key: " ".join([*dict(op.notes).get(key, "").split(), name])})
