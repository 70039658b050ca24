"""Lets a decoder give the logits of its last few positions, so that one call can verify several proposed tokens.

The further positions become further rows, from the op that picks the last one on. So a call that asks for nothing
computes what it did before, and a long prompt never pays for the logits of all its positions.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch

from tracemark.ir import Builder, Dim, EntryPoint, Graph, Module, Op, Rewriter, Symbol, Value, dims
from tracemark.ir.attributes import map_dims
from tracemark.ir.lanes import after_reshape, lanes_of
from tracemark.ir.matching import before_rearranging, producer, uniform_number
from tracemark.ir.module import claim_unique_name

_STEPWISE = ("quantized_linear", "round_to_codes", "round", "top_k", "argmax", "argmin")
"""The kinds of op in which the last bit of an operand can make a large difference to the result."""
_FINE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)

_Place: TypeAlias = tuple[int, Dim] | None
"""The axis and the stride of a call's tokens in a tensor, or None if an element may depend on several of them."""


def keep_positions(module: Module, rewriter: Rewriter) -> None:
    """Widen the last position, from which a causal decoder computes its one output, to `kept_positions` of them.

    Before:
        last = slice(hidden, axis=1, start=length - 1, stop=length, step=1)
        y = linear(last, w)
    After, with the size `kept` bound to the result of `kept_positions`:
        few = slice(hidden, axis=1, start=length - kept, stop=length, step=1)
        last = reshape(few, shape=[batch*kept, 1, 8])
        y = linear(last, w)
    """
    for entry in () if module.routes else module.entry_points.values():
        attentions = [op for op in entry.graph if op.kind == "cached_attention"]
        if (output := _only_output(entry, attentions)) is None:
            continue
        batch, length = attentions[0].operands[0].shape[:2]
        if isinstance(rows := dims.as_atom(batch), Symbol) and (tail := _tail(entry, output, batch, length)):
            kept = Symbol(claim_unique_name("kept", {size.name for size in entry.input_sizes()}), 1, example=1).dim
            is_steady = _rounds_finely(entry.graph) and _mixes_only_by_caches(entry.graph, tail, length)
            b = Builder(entry.graph, tail[0].origins, before=tail[0])
            b.bind_size(b.kept_positions(steady=is_steady), binds=(kept,))
            for op in tail:
                is_pick = _picks_last(op, length)
                rewriter.rewrite(op, partial(_pick_several, kept) if is_pick else partial(_with_rows, rows, kept))


def _only_output(entry: EntryPoint, attentions: Sequence[Op]) -> Value | None:
    """Return the one matrix that the entry point gives, if all else that a call does can be taken back by position."""
    caches = {cache for op in attentions for cache in op.results[1:]}
    others = [pair for pair in zip(entry.outputs, entry.graph.results, strict=True) if pair[1] not in caches]
    if not attentions or not all(op["causal"] for op in attentions) or len(others) != 1:
        return None
    ((output, value),) = others
    return value if not output.updates and value.rank == 2 else None


def _tail(entry: EntryPoint, output: Value, batch: Dim, length: Dim) -> list[Op] | None:
    """Return the ops from those that pick the last position to the output, if they serve it alone, row by row."""
    found: set[object] = set()
    pending = [output]
    while pending:
        if (op := pending.pop().op) is None or len(op.results) != 1 or op.result.shape[:1] != (batch,):
            return None
        if op not in found and not _picks_last(op, length):
            if not _is_row_by_row(op):
                return None
            pending += [one for one in op.operands if not one.constant]
        found.add(op)
    tail = [op for op in entry.graph if op in found]
    readers = {user for op in tail for user in op.result.users if op.result is not output or isinstance(user, Op)}
    return tail if readers <= found else None


def _picks_last(op: Op, length: Dim) -> bool:
    if op.kind not in ("slice", "gather") or not op["axis"] or op.operands[0].shape[op["axis"]] != length:
        return False
    if op.kind == "slice":
        return (op["start"], op["stop"]) == (length - 1, length)
    index = before_rearranging(op.operands[1])
    size = producer(index, "size")
    return index.type.numel == 1 and (size["value"] if size else uniform_number(index)) in (-1, length - 1)


def _is_row_by_row(op: Op) -> bool:
    """Return whether each row of the result comes from constants and that row of the other operands."""
    sizes = (size for value in (*op.operands, op.result) for size in value.shape[1:])
    if not all(isinstance(size, int) for size in sizes):
        return False
    axes = tuple(None if one.constant else 0 for one in op.operands)
    return op.kind == "reshape" or any((lane.operands, lane.results) == (axes, (0,)) for lane in lanes_of(op))


def _pick_several(kept: Dim, b: Builder, op: Op) -> Value:
    x, axis = op.operands[0], op["axis"]
    few = b.move_axis(b.slice(x, axis, x.shape[axis] - kept, x.shape[axis]), axis, 1)
    return b.reshape(few, (x.shape[0] * kept, *op.result.shape[1:]))


def _with_rows(rows: Symbol, kept: Dim, b: Builder, op: Op) -> Value:
    more = partial(dims.substitute, values={rows: rows.dim * kept})
    return b.build(op.kind, *op.operands, **{name: map_dims(one, more) for name, one in op.attributes.items()}).result


def _rounds_finely(graph: Graph) -> bool:
    """Return whether the rounding that differs between a call of one token and one of several stays that small."""
    made = (value for op in graph.walk() if any(not one.constant for one in op.operands) for value in op.results)
    return all(value.dtype in _FINE_DTYPES for value in made) and all(op.kind not in _STEPWISE for op in graph.walk())


def _mixes_only_by_caches(graph: Graph, tail: Sequence[Op], length: Dim) -> bool:
    """Return whether the tokens, which are the first input, reach one another only through causal attention."""
    tokens = graph.arguments[0]
    places: dict[Value, _Place] = {tokens: (1, 1) if tokens.shape[1:2] == (length,) else None}
    for op in graph:
        if op.regions or any(one in places for one in op.operands):
            places.update(zip(op.results, _places_after(op, places, length), strict=True))
    return all(places.get(op.operands[0]) == (op["axis"], 1) for op in tail if _picks_last(op, length))


def _places_after(op: Op, places: Mapping[Value, _Place], length: Dim) -> list[_Place]:
    """Return where each result has the tokens, given where the operands that depend on them do."""
    mixed: list[_Place] = [None] * len(op.results)
    given = {index: place for index, one in enumerate(op.operands) if (place := places.get(one))}
    strides = {stride for _, stride in given.values()}
    if op.regions or len(given) < sum(one in places for one in op.operands) or len(strides) != 1:
        return mixed
    if op.kind == "reshape":
        return [after_reshape(op.operands[0].shape, *given[0], length, op.result.shape)]
    if op.kind == "cached_attention":
        return [(1, 1), None, None] if max(given) < 3 and set(given.values()) == {(1, 1)} else mixed
    lanes = (one for one in lanes_of(op) if all(one.operands[index] == axis for index, (axis, _) in given.items()))
    return next(([(axis, next(iter(strides))) for axis in lane.results] for lane in lanes), mixed)
