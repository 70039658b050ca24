"""The pass: put views around every op that touches a complex tensor, then let the views cancel.

Cancelling builds no ops, so each op keeps its own origins and does not collect those of the ops before it.
"""

from typing import Any

from tracemark.ir import Builder, Graph, Module, Op, Rewriter, Rules, TensorType, Value
from tracemark.ir.graph import User
from tracemark.ir.matching import producer, uniform
from tracemark.ir.ops.complex_numbers import ViewAsReal, as_pairs, from_pairs
from tracemark.passes.cleanup import remove_dead_code
from tracemark.passes.complex_numbers.real_forms import RULES as REAL_FORMS
from tracemark.passes.complex_numbers.real_forms import paired_constant

_CANCELLATIONS = Rules()


def remove_complex(module: Module, rewriter: Rewriter) -> None:
    """Complex inputs, outputs and states become pairs too."""
    if not any(map(_has_complex, module.graphs())):
        return
    # An op that has no real form is no reason to refuse a model that never uses its result.
    remove_dead_code(module, rewriter)
    for name, initial in module.states.items():
        module.states[name] = paired_constant(initial) if initial.type.dtype.is_complex else initial
    for entry in module.entry_points.values():
        _pair_graph_edges(Builder(entry.graph, (entry.outputs[0].origin,)))
        for op in entry.graph.walk():
            if op.regions:
                _pair_control_flow_edges(op)
        rewriter.apply(REAL_FORMS, entry.graph)
        rewriter.apply(_CANCELLATIONS, entry.graph)
    remove_dead_code(module, rewriter)


def _has_complex(graph: Graph) -> bool:
    return any(one.dtype.is_complex for one in graph.arguments) or any(
        result.dtype.is_complex for op in graph.walk() for result in op.results
    )


def _pair_graph_edges(b: Builder) -> None:
    _receive_pairs(Builder(b.graph, b.origins, before=b.graph.first), *b.graph.arguments)
    _send_pairs(b, b.graph.end)


def _pair_control_flow_edges(op: Op) -> None:
    """In place, since the ops of a rebuilt region would lose their own origins."""
    assert op.graph is not None
    for region in op.regions:
        _pair_graph_edges(Builder(region, op.origins))
    _send_pairs(Builder(op.graph, op.origins, before=op), op)
    _receive_pairs(Builder(op.graph, op.origins, before=op.next), *op.results)
    op.attributes = {name: _paired_types(value) for name, value in op.attributes.items()}


def _send_pairs(b: Builder, user: User) -> None:
    user.set_operands([as_pairs(b, one) if one.dtype.is_complex else one for one in user.operands])


def _receive_pairs(b: Builder, *values: Value) -> None:
    for value in values:
        if value.dtype.is_complex:
            readers = list(value.users)
            value.type = ViewAsReal.infer(value.type)
            view = from_pairs(b, value)
            for reader in readers:
                reader.replace_operand(value, view)


def _paired_types(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_paired_types, attribute))
    is_complex_type = isinstance(attribute, TensorType) and attribute.dtype.is_complex
    return ViewAsReal.infer(attribute) if is_complex_type else attribute


@_CANCELLATIONS.on("view_as_real")
def cancel_views(b: Builder, op: Op) -> Value | None:
    inner = producer(op.operands[0], "view_as_complex")
    return inner.operands[0] if inner else None


@_CANCELLATIONS.on("gather")
def take_part_before_pairing(b: Builder, op: Op) -> Value | None:
    """Between two steps of arithmetic, the parts need not be interleaved."""
    pairs, index = op.operands
    joined, position = producer(pairs, "concat"), uniform(index)
    if not joined or index.rank or not isinstance(position, int) or not joined["axis"] == op["axis"] == pairs.rank - 1:
        return None
    if [one.shape[-1] for one in joined.operands] != [1, 1] or position not in (0, 1):
        return None
    part = producer(joined.operands[position], "reshape")
    return part.operands[0] if part and part.operands[0].type == op.result.type else None
