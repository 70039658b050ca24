"""Reads the nodes, inputs and outputs of an ONNX graph, without importing onnx or touching the weights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracemark.formats.onnx.protobuf import Field, fields, string_pair
from tracemark.support.limits import DEEPEST_NESTING

# MERGED ONNX's protobuf messages, read where they lie. The field numbers are those of onnx.proto.

MODEL_GRAPH = 7
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_VALUE_INFO = 1, 5, 11, 12, 13
NODE_INPUT, NODE_OUTPUT, NODE_NAME, NODE_KIND, NODE_ATTRIBUTE, NODE_DOC, NODE_METADATA = 1, 2, 3, 4, 5, 6, 9
ATTRIBUTE_GRAPH = 6
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME, TENSOR_EXTERNAL_DATA = 1, 2, 8, 13
TENSOR_VALUES = (4, 5, 6, 7, 9, 10, 11)
VALUE_NAME, VALUE_TYPE = 1, 2
TYPE_TENSOR = 1
TYPE_ELEMENT, TYPE_SHAPE = 1, 2
SHAPE_DIM = 1
DIM_VALUE, DIM_NAME = 1, 2


class Message:
    """The message in some fields of a buffer, where None is the whole buffer. Raises ValueError if it is malformed."""

    def __init__(self, buffer: memoryview, *within: Field | None) -> None:
        self._buffer = buffer
        self.fields: dict[int, list[Field]] = defaultdict(list)
        for holder in within:
            for field in fields(buffer, holder):
                self.fields[field.number].append(field)

    @staticmethod
    def graph_of(model: bytes | memoryview) -> "Message":
        return Message(memoryview(model), None).child(MODEL_GRAPH)

    def child(self, number: int) -> "Message":
        """Its occurrences merge, as protobuf has it."""
        return Message(self._buffer, *self.fields[number])

    def children(self, number: int) -> list["Message"]:
        return [Message(self._buffer, field) for field in self.fields[number]]

    def texts(self, number: int) -> list[str]:
        return [str(self._buffer[field.content : field.end], errors="replace") for field in self.fields[number]]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if self.fields[number] else ""

    def integer(self, number: int) -> int:
        varint = (byte for field in self.fields[number][-1:] for byte in self._buffer[field.content : field.end][:10])
        return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(varint))

    def pairs(self, number: int) -> dict[str, str]:
        found = (string_pair(self._buffer, entry) for entry in self.fields[number])
        return {key: str(value, errors="replace") for key, value in found}

    def size(self, *numbers: int) -> int:
        """Of the fields' contents, in bytes."""
        return sum(field.end - field.content for number in numbers for field in self.fields[number])

    def contents(self, *numbers: int) -> bytes:
        return b"".join(self._buffer[field.content : field.end] for number in numbers for field in self.fields[number])

    def encoded(self, *numbers: int) -> bytes:
        return b"".join(self._buffer[field.start : field.end] for number in numbers for field in self.fields[number])


# MERGED The nodes and the ends of an ONNX graph, read without importing onnx and without touching the weight

_LARGEST_COMPARED = 256
_MESSAGES_A_LEVEL = 3
"""A node, its attribute and the graph in that."""


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    name: str
    kind: str
    inputs: tuple[str, ...]
    """Like `outputs`, without the optional ones that are left out."""
    outputs: tuple[str, ...]
    attributes: object
    """Equal only for nodes whose attributes are."""
    doc: str
    metadata: dict[str, str]


@dataclass(frozen=True, slots=True)
class End:
    """An input or an output. The element type is ONNX's number, and a size that has no name is ""."""

    name: str
    element_type: int
    shape: tuple[int | str, ...]


class OnnxGraph:
    """Raises ValueError on malformed bytes. The nodes of a nested graph follow the node that holds it."""

    def __init__(self, model: bytes | memoryview) -> None:
        self.initializers: dict[str, object] = {}
        """With values that are equal only for tensors that are."""
        graph = Message.graph_of(model)
        self.nodes = list(self._nodes(graph))
        self.inputs = [end for end in map(_end, graph.children(GRAPH_INPUT)) if end.name not in self.initializers]
        self.outputs = list(map(_end, graph.children(GRAPH_OUTPUT)))
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self._readers[name].append(node)

    def readers(self, *tensors: str) -> list[Node]:
        return [node for name in tensors for node in self._readers.get(name, ())]

    def writers(self, *tensors: str) -> list[Node]:
        return [self.producers[name] for name in tensors if name in self.producers]

    def _nodes(self, graph: Message, depth: int = 0) -> Iterator[Node]:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
        for tensor in graph.children(GRAPH_INITIALIZER):
            unnamed = [number for number in tensor.fields if number != TENSOR_NAME]
            self.initializers[tensor.text(TENSOR_NAME)] = _identity(tensor, *unnamed)
        for node in graph.children(GRAPH_NODE):
            yield Node(
                node.text(NODE_NAME),
                node.text(NODE_KIND),
                tuple(filter(None, node.texts(NODE_INPUT))),
                tuple(filter(None, node.texts(NODE_OUTPUT))),
                _identity(node, NODE_ATTRIBUTE),
                node.text(NODE_DOC),
                node.pairs(NODE_METADATA),
            )
            for nested in node.child(NODE_ATTRIBUTE).children(ATTRIBUTE_GRAPH):
                yield from self._nodes(nested, depth + _MESSAGES_A_LEVEL)


def tensor_shapes(model: bytes | memoryview) -> dict[str, tuple[int | str, ...]]:
    """The shape of each result in the main graph whose type is stored. Scalars and unknown ranks are left out."""
    graph = Message.graph_of(model)
    values = map(_end, (*graph.children(GRAPH_VALUE_INFO), *graph.children(GRAPH_OUTPUT)))
    return {value.name: value.shape for value in values if value.shape}


def _end(value: Message) -> End:
    tensor = value.child(VALUE_TYPE).child(TYPE_TENSOR)
    shape = tuple(
        dim.integer(DIM_VALUE) if dim.fields[DIM_VALUE] else dim.text(DIM_NAME)
        for dim in tensor.child(TYPE_SHAPE).children(SHAPE_DIM)
    )
    return End(value.text(VALUE_NAME), tensor.integer(TYPE_ELEMENT), shape)


def _identity(message: Message, *numbers: int) -> object:
    return message.encoded(*numbers) if message.size(*numbers) <= _LARGEST_COMPARED else object()
