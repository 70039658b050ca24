"""Checks that a stored graph fits its signature and its weights, without importing onnx. Faults are ValueErrors."""

from tracemark.formats.artifact import StoredGraph
from tracemark.formats.external_data import data_extents, external_tensors
from tracemark.formats.onnx.protobuf import fields
from tracemark.signatures.signature import Signature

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
