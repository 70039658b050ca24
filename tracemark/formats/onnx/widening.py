"""Lets ONNX Runtime run a bfloat16 graph that was written for a GPU, by computing it in float32.

No provider has bfloat16 kernels for all of a model's operators, and the CPU has next to none. The graph keeps its
inputs, outputs and weights, and still rounds wherever it casts to bfloat16.
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import TARGET, StoredGraph
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.encoding import node_field
from tracemark.formats.onnx.protobuf import Message, whole_field
from tracemark.support.limits import DEEPEST_NESTING

_FLOAT32, _BFLOAT16 = 1, 16
_WIDE, _ROUNDED = b" as float32", b" as bfloat16"


def without_bfloat16_arithmetic(stored: StoredGraph, on_cuda: bool = False) -> StoredGraph:
    """Return the graph with each bfloat16 op in float32, unless it was written for the kernels that are to run it.

    Only the targets for TensorRT and for CUDA have such ops.
    """
    model = Message(memoryview(stored.model), None)
    try:
        if model.pairs(schema.MODEL_METADATA).get(TARGET) not in (("tensorrt",) if on_cuda else ("tensorrt", "cuda")):
            return stored
        graph = _main_graph(model.child(schema.MODEL_GRAPH))
    except ValueError as error:
        raise ArtifactError(f"{stored.source} is damaged: {error}") from error
    return replace(stored, model=model.all_but(schema.MODEL_GRAPH) + whole_field(schema.MODEL_GRAPH, graph))


def _main_graph(graph: Message) -> bytes:
    """Cast the inputs and weights up first, and the outputs down last. The nodes between use wide copies of those."""
    inputs, outputs = (
        [one.contents(schema.VALUE_NAME) for one in graph.children(side) if _is_bfloat16(one)]
        for side in (schema.GRAPH_INPUT, schema.GRAPH_OUTPUT)
    )
    weights = (one for one in graph.children(schema.GRAPH_INITIALIZER) if one.integer(schema.TENSOR_TYPE) == _BFLOAT16)
    given = dict.fromkeys([*inputs, *(one.contents(schema.TENSOR_NAME) for one in weights)])
    first = (_cast(name, name + _WIDE, _FLOAT32) for name in given)
    last = (_cast(name + _WIDE, name, _BFLOAT16) for name in outputs)
    nodes = _nodes(graph, {*given, *outputs}, 0)
    kept = graph.all_but(schema.GRAPH_NODE, schema.GRAPH_VALUE_INFO)
    return b"".join((kept, *first, *nodes, *last, *_retyped(graph, schema.GRAPH_VALUE_INFO)))


def _nodes(graph: Message, copied: Set[bytes], depth: int) -> Iterator[bytes]:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
    for node in graph.children(schema.GRAPH_NODE):
        inputs, outputs = (
            [name + _WIDE if name in copied else name for name in node.strings(side)]
            for side in (schema.NODE_INPUT, schema.NODE_OUTPUT)
        )
        attributes = node.children(schema.NODE_ATTRIBUTE)
        is_cast = node.text(schema.NODE_KIND) == "Cast"
        rounds = is_cast and any(one.integer(schema.ATTRIBUTE_INTEGER) == _BFLOAT16 for one in attributes)
        parts = (
            *(whole_field(schema.NODE_INPUT, name) for name in inputs),
            *(whole_field(schema.NODE_OUTPUT, name + _ROUNDED * rounds) for name in outputs),
            *(whole_field(schema.NODE_ATTRIBUTE, _attribute(one, copied, depth)) for one in attributes),
            node.all_but(schema.NODE_INPUT, schema.NODE_OUTPUT, schema.NODE_ATTRIBUTE),
        )
        yield whole_field(schema.GRAPH_NODE, b"".join(parts))
        yield from (_cast(name + _ROUNDED, name, _FLOAT32) for name in outputs if rounds)


def _attribute(attribute: Message, copied: Set[bytes], depth: int) -> bytes:
    """Return an attribute, with the graph of a branch or a loop wholly in float32."""
    encoded, values = attribute.all_but(schema.ATTRIBUTE_GRAPH), (schema.GRAPH_INPUT, schema.GRAPH_OUTPUT)
    for graph in attribute.children(schema.ATTRIBUTE_GRAPH):
        kept = graph.all_but(schema.GRAPH_NODE, schema.GRAPH_VALUE_INFO, *values)
        parts = kept, *_nodes(graph, copied, depth + 1), *_retyped(graph, schema.GRAPH_VALUE_INFO, *values)
        encoded += whole_field(schema.ATTRIBUTE_GRAPH, b"".join(parts))
    return encoded


def _retyped(graph: Message, *numbers: int) -> Iterator[bytes]:
    # Protobuf merges a message that is given twice, and takes the later of two numbers.
    wide = whole_field(schema.VALUE_TYPE, whole_field(schema.TYPE_TENSOR, bytes([schema.TYPE_ELEMENT << 3, _FLOAT32])))
    for number in numbers:
        yield from (whole_field(number, one.all_but() + wide * _is_bfloat16(one)) for one in graph.children(number))


def _is_bfloat16(value: Message) -> bool:
    return value.child(schema.VALUE_TYPE).child(schema.TYPE_TENSOR).integer(schema.TYPE_ELEMENT) == _BFLOAT16


def _cast(source: bytes, result: bytes, dtype: int) -> bytes:
    return node_field("Cast", [source], result, to=dtype)
