"""Lists and checks the weights of an ONNX graph and their external data, without importing onnx."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracemark.formats.artifact import StoredGraph
from tracemark.formats.onnx.graph import GRAPH_INITIALIZER, TENSOR_EXTERNAL_DATA, TENSOR_NAME, TENSOR_VALUES, Message
from tracemark.formats.onnx.protobuf import Field, fields, string_pair, whole_field
from tracemark.signatures.signature import Signature
from tracemark.support.limits import DEEPEST_NESTING

# MERGED Finds every reference to external data in an ONNX model, without importing onnx.

# From onnx.proto: for each message that can lead to a tensor, the numbers and messages of the fields that do.
_LEADS_TO: Mapping[str, Mapping[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


class ExternalTensor(NamedTuple):
    location: str
    offset: int
    length: int
    """0 when the model does not say."""


def external_tensors(model: memoryview) -> list[ExternalTensor]:
    """Those of nested graphs, attributes and functions too. Raises ValueError if the model is malformed."""
    found = []
    pending: list[tuple[str, Field | None, int]] = [("model", None, 0)]
    while pending:
        message, within, depth = pending.pop()
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
        if message != "tensor":
            leads = _LEADS_TO[message]
            pending += [(leads[one.number], one, depth + 1) for one in fields(model, within) if one.number in leads]
            continue
        pairs = (string_pair(model, one) for one in fields(model, within) if one.number == TENSOR_EXTERNAL_DATA)
        if where := {key: bytes(value).decode() for key, value in pairs}:
            extent = where.get("offset", "0"), where.get("length", "0")
            if "location" not in where or not all(map(str.isdecimal, extent)):
                raise ValueError("a weight does not say where its data is")
            found.append(ExternalTensor(where["location"], *map(int, extent)))
    return found[::-1]


def data_extents(tensors: Iterable[ExternalTensor]) -> dict[str, int]:
    """How many bytes each location must have."""
    extents: dict[str, int] = {}
    for location, offset, length in tensors:
        extents[location] = max(offset + length, extents.get(location, 0))
    return extents


# MERGED The names and sizes of a graph's weights, read without importing onnx and without touching their val


@dataclass(frozen=True, slots=True)
class StoredWeight:
    name: str
    nbytes: int


def weight_sizes(part: str, graph: StoredGraph, hidden: Mapping[str, str]) -> Iterator[tuple[Hashable, StoredWeight]]:
    """Each after its place, which is equal for a weight that parts share. Raises ValueError on a malformed graph."""
    for tensor in Message.graph_of(graph.model).children(GRAPH_INITIALIZER):
        name, where = tensor.text(TENSOR_NAME), tensor.pairs(TENSOR_EXTERNAL_DATA)
        if location := where.get("location"):
            offset = int(where.get("offset", 0))
            place: Hashable = location, offset
            nbytes = int(where.get("length", len(graph.data.get(location, b"")) - offset))
        else:
            place, nbytes = (part, name), tensor.size(*TENSOR_VALUES)
        yield place, StoredWeight(hidden.get(name, name), nbytes)


# MERGED Checks that a stored graph fits its signature and its weights, without importing onnx. Faults are Va

# Field numbers from onnx.proto.
MODEL_GRAPH = 7
_GRAPH_INPUT, _GRAPH_OUTPUT = 11, 12
_VALUE_NAME = 1


def check_graph(graph: StoredGraph, signature: Signature) -> None:
    check_ends(graph, signature)
    # ONNX Runtime would look for any other location in the working directory.
    for location, end in data_extents(external_tensors(memoryview(graph.model))).items():
        if location not in graph.data or end > len(graph.data[location]):
            raise ValueError("a weight lies outside the data")


def check_ends(graph: StoredGraph, signature: Signature) -> None:
    """Outputs go by position. Inputs go by name, and another tool may have listed the weights among them."""
    model = memoryview(graph.model)
    names: dict[int, list[str]] = {_GRAPH_INPUT: [], _GRAPH_OUTPUT: []}
    for main in (one for one in fields(model) if one.number == MODEL_GRAPH):
        for end in (one for one in fields(model, main) if one.number in names):
            held = (one for one in fields(model, end) if one.number == _VALUE_NAME)
            names[end.number] += (str(model[one.content : one.end], errors="replace") for one in held)
    if absent := {spec.name for spec in signature.inputs}.difference(names[_GRAPH_INPUT]):
        raise ValueError(f"there is no input {min(absent)!r}, which the signature has")
    if names[_GRAPH_OUTPUT] != (outputs := [spec.name for spec in signature.outputs]):
        raise ValueError(f"the outputs are {names[_GRAPH_OUTPUT]!s:.200}, and the signature has {outputs!s:.200}")


# MERGED Lists the stored weights of a graph, and marks some as not constant, without importing onnx.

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
