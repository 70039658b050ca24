"""Encodes the few messages that the runtime adds to a graph while it loads, without importing onnx."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from tracemark.formats.onnx import schema
from tracemark.formats.onnx.protobuf import integer_field, whole_field
from tracemark.support.arrays import Array

_ONNX_TYPES = {name: number for number, name in schema.DTYPES.items()}

_Attribute = int | tuple[int, ...] | bytes
"""Bytes are an encoded graph."""


class NodeList:
    """The encoded nodes of a graph that is being built. Its constants go into `initializers`, for the main graph."""

    def __init__(
        self, initializers: dict[bytes, bytes], numbers: Iterator[int] | None = None, label: bytes = b""
    ) -> None:
        self._initializers, self._numbers = initializers, numbers or count()
        self.label = label
        """The start of each new node's name, by which a failure is traced to the source."""
        self._results: dict[object, bytes] = {}
        self.fields: list[bytes] = []

    def nested(self) -> "NodeList":
        return NodeList(self._initializers, self._numbers, self.label)

    def returning(self, output: bytes) -> bytes:
        """Encode the nodes as a graph that has no inputs."""
        result = whole_field(schema.GRAPH_OUTPUT, whole_field(schema.VALUE_NAME, output))
        return b"".join((*self.fields, whole_field(schema.GRAPH_NAME, output), result))

    def add(self, kind: str, *inputs: bytes, **attributes: _Attribute) -> bytes:
        """Add a node, unless an equal one is there, and return its result. A `kind` may follow a domain and a dot."""
        if (key := (kind, inputs, *attributes.items())) not in self._results:
            domain, _, operator = kind.rpartition(".")
            self._results[key] = b"%s %d" % (self.label, next(self._numbers))
            self.fields.append(node_field(operator, inputs, self._results[key], domain, **attributes))
        return self._results[key]

    def reshape(self, x: bytes, *shape: int) -> bytes:
        return self.add("Reshape", x, self.constant(list(shape)))

    def cast(self, x: bytes, dtype: str, to: str) -> bytes:
        return x if dtype == to else self.add("Cast", x, to=_ONNX_TYPES[to])

    def floats(self, value: Any, label: str = "") -> bytes:
        return self.constant(value, np.float32, label)

    def constant(self, value: Any, dtype: Any = np.int64, label: str = "") -> bytes:
        """Return the name of a constant. A `label` stands for a value that is too long to print."""
        name = f"{label or value} as {np.dtype(dtype)}".encode()
        if name not in self._initializers:
            self._initializers[name] = _initializer_field(name, np.array(value, dtype))
        return name


def node_field(
    kind: str, inputs: Iterable[bytes], output: bytes, domain: str = "", /, **attributes: _Attribute
) -> bytes:
    """Encode a node as a field of its graph. It is named after its output."""
    parts = (
        *(whole_field(schema.NODE_INPUT, one) for one in inputs),
        *(whole_field(number, output) for number in (schema.NODE_OUTPUT, schema.NODE_NAME)),
        whole_field(schema.NODE_KIND, kind.encode()),
        whole_field(schema.NODE_DOMAIN, domain.encode()),
        *(whole_field(schema.NODE_ATTRIBUTE, _attribute(key, value)) for key, value in attributes.items()),
    )
    return whole_field(schema.GRAPH_NODE, b"".join(parts))


def _initializer_field(name: bytes, array: Array) -> bytes:
    parts = (
        *(integer_field(schema.TENSOR_DIMS, size) for size in array.shape),
        integer_field(schema.TENSOR_TYPE, _ONNX_TYPES[array.dtype.name]),
        whole_field(schema.TENSOR_NAME, name),
        whole_field(schema.TENSOR_RAW_DATA, array.astype(array.dtype.newbyteorder("<")).tobytes()),
    )
    return whole_field(schema.GRAPH_INITIALIZER, b"".join(parts))


def _attribute(name: str, value: _Attribute) -> bytes:
    if isinstance(value, int):
        content, kind = integer_field(schema.ATTRIBUTE_INTEGER, value), schema.OF_TYPE_INTEGER
    elif isinstance(value, tuple):
        content = b"".join(integer_field(schema.ATTRIBUTE_INTEGERS, one) for one in value)
        kind = schema.OF_TYPE_INTEGERS
    else:
        content, kind = whole_field(schema.ATTRIBUTE_GRAPH, value), schema.OF_TYPE_GRAPH
    return whole_field(schema.ATTRIBUTE_NAME, name.encode()) + content + integer_field(schema.ATTRIBUTE_TYPE, kind)
