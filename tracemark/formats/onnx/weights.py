"""Lists the stored weights of a graph, and marks some as not constant, without importing onnx."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tracemark.formats.artifact import StoredGraph
from tracemark.formats.graph_checks import MODEL_GRAPH
from tracemark.formats.onnx.protobuf import Field, fields, string_pair, whole_field

# Field numbers from onnx.proto.
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT = 1, 5, 11
_NODE_INPUT, _NODE_KIND, _NODE_ATTRIBUTE = 1, 4, 5
_ATTRIBUTE_GRAPH = 6
_TENSOR_TYPE, _TENSOR_NAME, _TENSOR_EXTERNAL_DATA = 2, 8, 13
_VALUE_NAME, _VALUE_TYPE, _TYPE_OF_TENSOR, _ELEMENT_TYPE = 1, 2, 1, 1


@dataclass(frozen=True, slots=True)
class Weight:
    name: bytes
    element_type: bytes
    """As it is encoded."""
    place: tuple[str, bytes, bytes]
    """A folder, a location and an offset. Graphs that share a weight give the same."""


def stored_weights(graph: StoredGraph) -> list[Weight]:
    """The external ones of the main graph, other than those that are among its inputs already."""
    model, weights = memoryview(graph.model), []
    members = list(_within(model, _within(model, [None], MODEL_GRAPH), _GRAPH_INITIALIZER, _GRAPH_INPUT))
    inputs = set(_contents(model, (one for one in members if one.number == _GRAPH_INPUT), _VALUE_NAME))
    for tensor in (one for one in members if one.number == _GRAPH_INITIALIZER):
        found = list(fields(model, tensor))
        where = dict(string_pair(model, one) for one in found if one.number == _TENSOR_EXTERNAL_DATA)
        own = {one.number: model[one.content : one.end] for one in found}
        if where and (name := bytes(own.get(_TENSOR_NAME, b""))) not in inputs:
            place = os.path.dirname(graph.source), bytes(where.get("location", b"")), bytes(where.get("offset", b"0"))
            weights.append(Weight(name, bytes(own.get(_TENSOR_TYPE, b"\0")), place))
    return weights


def computed_with(graph: StoredGraph) -> set[bytes]:
    """The names of the tensors that some node reads, other than to look up rows."""
    model, names = memoryview(graph.model), set[bytes]()
    graphs = list(_within(model, [None], MODEL_GRAPH))
    while graphs:
        for node in _within(model, [graphs.pop()], _GRAPH_NODE):
            if not any(kind.startswith(b"Gather") for kind in _contents(model, [node], _NODE_KIND)):
                names.update(_contents(model, [node], _NODE_INPUT))
                graphs += _within(model, _within(model, [node], _NODE_ATTRIBUTE), _ATTRIBUTE_GRAPH)
    return names


def with_weights_as_inputs(graph: StoredGraph, weights: Iterable[Weight]) -> StoredGraph:
    """A weight that is also an input is only a default, so an engine can neither fold it nor repack it."""

    def described(weight: Weight) -> bytes:
        tensor_type = whole_field(_TYPE_OF_TENSOR, bytes([_ELEMENT_TYPE << 3]) + weight.element_type)
        return whole_field(_VALUE_NAME, weight.name) + whole_field(_VALUE_TYPE, tensor_type)

    inputs = b"".join(whole_field(_GRAPH_INPUT, described(weight)) for weight in weights)
    # Protobuf merges a message that is given twice.
    return replace(graph, model=graph.model + whole_field(MODEL_GRAPH, inputs)) if inputs else graph


def _within(model: memoryview, messages: Iterable[Field | None], *numbers: int) -> Iterator[Field]:
    return (one for message in messages for one in fields(model, message) if one.number in numbers)


def _contents(model: memoryview, messages: Iterable[Field], number: int) -> Iterator[bytes]:
    return (bytes(model[one.content : one.end]) for one in _within(model, messages, number))
