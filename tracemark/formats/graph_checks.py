"""Checks that a stored graph fits its signature and its weights, without importing onnx. Faults are ValueErrors."""

from tracemark.formats.artifact import StoredGraph
from tracemark.formats.external_data import data_extents, external_tensors
from tracemark.formats.protobuf import fields
from tracemark.formats.signature import Signature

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
    """Another tool may have added some, so the graph can have more than the signature."""
    model = memoryview(graph.model)
    names: dict[int, set[bytes]] = {_GRAPH_INPUT: set(), _GRAPH_OUTPUT: set()}
    for main in (one for one in fields(model) if one.number == MODEL_GRAPH):
        for end in (one for one in fields(model, main) if one.number in names):
            held = (one for one in fields(model, end) if one.number == _VALUE_NAME)
            names[end.number].update(graph.model[one.content : one.end] for one in held)
    for number, side, specs in (
        (_GRAPH_INPUT, "input", signature.inputs),
        (_GRAPH_OUTPUT, "output", signature.outputs),
    ):
        if absent := [spec.name for spec in specs if spec.name.encode(errors="replace") not in names[number]]:
            raise ValueError(f"there is no {side} {absent[0]!r}, which the signature has")
