"""The names and sizes of a graph's weights, read without importing onnx and without touching their values."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from tracemark.debugging.graphs.messages import (
    GRAPH_INITIALIZER,
    TENSOR_EXTERNAL_DATA,
    TENSOR_NAME,
    TENSOR_VALUES,
    Message,
)
from tracemark.formats.artifact import StoredGraph


@dataclass(frozen=True, slots=True)
class StoredWeight:
    name: str
    nbytes: int


def stored_weights(part: str, graph: StoredGraph, hidden: Mapping[str, str]) -> Iterator[tuple[Hashable, StoredWeight]]:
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
