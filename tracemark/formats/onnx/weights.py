"""Lists the weights of an ONNX graph, without importing onnx or reading their values.

A weight is external when the graph only refers to its bytes, by a location (a file's name), an offset and a length.
The functions here raise ValueError for a malformed model.
"""

import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracemark.formats.artifact import StoredGraph
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.protobuf import Field, Message, fields, string_pair, whole_field
from tracemark.support.limits import DEEPEST_NESTING

_VARINT = re.compile(rb"[\x80-\xff]*[\x00-\x7f]")
_LEADS_TO: Mapping[str, Mapping[int, str]] = {
    "model": {schema.MODEL_GRAPH: "graph", schema.MODEL_TRAINING: "training", schema.MODEL_FUNCTION: "function"},
    "training": dict.fromkeys(schema.TRAINING_GRAPHS, "graph"),
    "function": {schema.FUNCTION_NODE: "node", schema.FUNCTION_ATTRIBUTE: "attribute"},
    "graph": {schema.GRAPH_NODE: "node", schema.GRAPH_INITIALIZER: "tensor", schema.GRAPH_SPARSE: "sparse"},
    "node": {schema.NODE_ATTRIBUTE: "attribute"},
    "attribute": {schema.ATTRIBUTE_GRAPH: "graph", schema.ATTRIBUTE_GRAPHS: "graph"}
    | dict.fromkeys(schema.ATTRIBUTE_TENSORS, "tensor")
    | dict.fromkeys(schema.ATTRIBUTE_SPARSE, "sparse"),
    "sparse": dict.fromkeys(schema.SPARSE_TENSORS, "tensor"),
}
"""For each message that can lead to a tensor, the fields that do, with the message that each holds."""


class ExternalTensor(NamedTuple):
    location: str
    offset: int
    length: int
    """The number of bytes, or 0 when the model does not say."""


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """The name of one weight of a saved model, and the number of bytes that it is stored in."""

    name: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class ExternalWeight:
    """An external weight of the main graph, with its name, element type and sizes still encoded."""

    name: bytes
    element_type: bytes
    shape: tuple[bytes, ...]
    place: tuple[str, str, str]
    """The folder, location and offset of its bytes, which are the same in all graphs that share the weight."""

    @property
    def dtype(self) -> str | None:
        return schema.DTYPES.get(self.element_type[0])


def external_tensors(model: memoryview) -> list[ExternalTensor]:
    """Return every reference to external data, including those in nested graphs, attributes and functions."""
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
        pairs = (string_pair(model, one) for one in fields(model, within) if one.number == schema.TENSOR_EXTERNAL_DATA)
        if where := {key: bytes(value).decode() for key, value in pairs}:
            extent = where.get("offset", "0"), where.get("length", "0")
            if "location" not in where or not all(map(str.isdecimal, extent)):
                raise ValueError("a weight does not say where its data is")
            found.append(ExternalTensor(where["location"], *map(int, extent)))
    return found[::-1]


def data_extents(tensors: Iterable[ExternalTensor]) -> dict[str, int]:
    """Return how many bytes each location must have."""
    extents: dict[str, int] = {}
    for location, offset, length in tensors:
        extents[location] = max(offset + length, extents.get(location, 0))
    return extents


def check_external_data(graph: StoredGraph) -> None:
    """Require every weight to lie in the graph's own data. ONNX Runtime would look in the working directory."""
    for location, end in data_extents(external_tensors(memoryview(graph.model))).items():
        if location not in graph.data or end > len(graph.data[location]):
            raise ValueError("a weight lies outside the data")


def weight_sizes(part: str, graph: StoredGraph, hidden: Mapping[str, str]) -> Iterator[tuple[Hashable, StoredWeight]]:
    """Yield each weight after a key that is equal where parts share it. `hidden` restores stripped names."""
    for tensor in Message.graph_of(graph.model).children(schema.GRAPH_INITIALIZER):
        name, where = tensor.text(schema.TENSOR_NAME), tensor.pairs(schema.TENSOR_EXTERNAL_DATA)
        if location := where.get("location"):
            offset = int(where.get("offset", 0))
            place: Hashable = location, offset
            nbytes = int(where.get("length", len(graph.data.get(location, b"")) - offset))
        else:
            place, nbytes = (part, name), tensor.size(*schema.TENSOR_VALUES)
        yield place, StoredWeight(hidden.get(name, name), nbytes)


def external_weights(graph: StoredGraph) -> list[ExternalWeight]:
    """Return the external weights of the main graph, except those that are also listed as inputs."""
    main, weights = Message.graph_of(graph.model), []
    inputs = {value.contents(schema.VALUE_NAME) for value in main.children(schema.GRAPH_INPUT)}
    for tensor in main.children(schema.GRAPH_INITIALIZER):
        name, where = tensor.contents(schema.TENSOR_NAME), tensor.pairs(schema.TENSOR_EXTERNAL_DATA)
        if where and name not in inputs:
            place = os.path.dirname(graph.source), where.get("location", ""), where.get("offset", "0")
            shape = tuple(_VARINT.findall(tensor.contents(schema.TENSOR_DIMS)))
            weights.append(ExternalWeight(name, tensor.contents(schema.TENSOR_TYPE) or b"\0", shape, place))
    return weights


def arithmetic_operands(graph: StoredGraph) -> set[bytes]:
    """Return the names of the tensors that some node reads, other than to look up rows."""
    pending, names = [Message.graph_of(graph.model)], set[bytes]()
    while pending:
        for node in pending.pop().children(schema.GRAPH_NODE):
            if not node.text(schema.NODE_KIND).startswith("Gather"):
                names.update(node.strings(schema.NODE_INPUT))
                pending += node.child(schema.NODE_ATTRIBUTE).children(schema.ATTRIBUTE_GRAPH)
    return names


def with_weights_as_inputs(graph: StoredGraph, weights: Iterable[ExternalWeight]) -> StoredGraph:
    """Return the graph with these weights also listed as inputs, so that ONNX Runtime does not fold or repack them."""

    def value_info(weight: ExternalWeight) -> bytes:
        # Some of ONNX Runtime's own operators refuse an operand of unknown shape.
        sizes = (whole_field(schema.SHAPE_DIM, bytes([schema.DIM_VALUE << 3]) + size) for size in weight.shape)
        shape = whole_field(schema.TYPE_SHAPE, b"".join(sizes))
        tensor_type = whole_field(schema.TYPE_TENSOR, bytes([schema.TYPE_ELEMENT << 3]) + weight.element_type + shape)
        return whole_field(schema.VALUE_NAME, weight.name) + whole_field(schema.VALUE_TYPE, tensor_type)

    inputs = b"".join(whole_field(schema.GRAPH_INPUT, value_info(weight)) for weight in weights)
    # Protobuf merges a message that is given twice.
    return replace(graph, model=graph.model + whole_field(schema.MODEL_GRAPH, inputs)) if inputs else graph
