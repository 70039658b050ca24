"""Encodes the few messages that the runtime adds to a graph while it loads, without importing onnx."""

from collections.abc import Iterable

from tracemark.formats.onnx import schema
from tracemark.formats.onnx.protobuf import integer_field, whole_field
from tracemark.support.arrays import Array

_ONNX_TYPES = {name: number for number, name in schema.DTYPES.items()}


def node_field(kind: str, inputs: Iterable[bytes], output: bytes, domain: str = "", **attributes: int | bytes) -> bytes:
    """Encode a node as a field of its graph. It is named after its output. An attribute is an int or a graph."""
    parts = (
        *(whole_field(schema.NODE_INPUT, name) for name in inputs),
        *(whole_field(number, output) for number in (schema.NODE_OUTPUT, schema.NODE_NAME)),
        whole_field(schema.NODE_KIND, kind.encode()),
        whole_field(schema.NODE_DOMAIN, domain.encode()),
        *(whole_field(schema.NODE_ATTRIBUTE, _attribute(name, value)) for name, value in attributes.items()),
    )
    return whole_field(schema.GRAPH_NODE, b"".join(parts))


def branch(nodes: Iterable[bytes], output: bytes) -> bytes:
    """Encode a graph that has no inputs, from the fields of its nodes."""
    result = whole_field(schema.GRAPH_OUTPUT, whole_field(schema.VALUE_NAME, output))
    return b"".join((*nodes, whole_field(schema.GRAPH_NAME, output), result))


def initializer_field(name: bytes, array: Array) -> bytes:
    parts = (
        *(integer_field(schema.TENSOR_DIMS, size) for size in array.shape),
        integer_field(schema.TENSOR_TYPE, _ONNX_TYPES[array.dtype.name]),
        whole_field(schema.TENSOR_NAME, name),
        whole_field(schema.TENSOR_RAW_DATA, array.astype(array.dtype.newbyteorder("<")).tobytes()),
    )
    return whole_field(schema.GRAPH_INITIALIZER, b"".join(parts))


def _attribute(name: str, value: int | bytes) -> bytes:
    if isinstance(value, int):
        content, kind = integer_field(schema.ATTRIBUTE_INTEGER, value), schema.OF_TYPE_INTEGER
    else:
        content, kind = whole_field(schema.ATTRIBUTE_GRAPH, value), schema.OF_TYPE_GRAPH
    return whole_field(schema.ATTRIBUTE_NAME, name.encode()) + content + integer_field(schema.ATTRIBUTE_TYPE, kind)
