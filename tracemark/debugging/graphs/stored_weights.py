"""The names and sizes of a graph's weights, read without importing onnx and without touching their values."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from tracemark.formats.artifact import StoredGraph
from tracemark.formats.protobuf import fields, string_pair

# Field numbers from onnx.proto.
_MODEL_GRAPH, _GRAPH_INITIALIZER = 7, 5
_TENSOR_NAME, _TENSOR_EXTERNAL_DATA = 8, 13
_TENSOR_VALUES = (4, 5, 6, 7, 9, 10, 11)


@dataclass(frozen=True, slots=True)
class StoredWeight:
    name: str
    nbytes: int


def stored_weights(part: str, graph: StoredGraph, hidden: Mapping[str, str]) -> Iterator[tuple[Hashable, StoredWeight]]:
    """Each after its place, which is equal for a weight that parts share. Raises ValueError on a malformed graph."""
    model = memoryview(graph.model)
    graphs = (one for one in fields(model) if one.number == _MODEL_GRAPH)
    for tensor in (one for held in graphs for one in fields(model, held) if one.number == _GRAPH_INITIALIZER):
        found = list(fields(model, tensor))
        name = "".join(
            str(model[one.content : one.end], errors="replace") for one in found if one.number == _TENSOR_NAME
        )
        pairs = (string_pair(model, one) for one in found if one.number == _TENSOR_EXTERNAL_DATA)
        where = {key: bytes(value).decode() for key, value in pairs}
        if location := where.get("location"):
            offset = int(where.get("offset", 0))
            place: Hashable = location, offset
            nbytes = int(where.get("length", len(graph.data.get(location, b"")) - offset))
        else:
            place, nbytes = (part, name), sum(one.end - one.content for one in found if one.number in _TENSOR_VALUES)
        yield place, StoredWeight(hidden.get(name, name), nbytes)
