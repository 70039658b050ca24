"""The nodes and the ends of an ONNX graph, read without importing onnx and without touching the weights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracemark.formats.protobuf import Field, fields, string_pair

# Field numbers from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_KIND, _NODE_ATTRIBUTE, _NODE_DOC, _NODE_METADATA = 1, 2, 3, 4, 5, 6, 9
_ATTRIBUTE_GRAPH = 6
_TENSOR_NAME = 8
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_TYPE_ELEMENT, _TYPE_SHAPE = 1, 2
_SHAPE_DIM = 1
_DIM_VALUE, _DIM_NAME = 1, 2

_LARGEST_COMPARED = 256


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
        self._buffer = memoryview(model)
        self.initializers: dict[str, object] = {}
        """With values that are equal only for tensors that are."""
        graphs = self._split(None)[_MODEL_GRAPH]
        self.nodes = [node for graph in graphs for node in self._nodes(graph)]
        ends = self._split(*graphs)
        self.inputs = [end for end in map(self._end, ends[_GRAPH_INPUT]) if end.name not in self.initializers]
        self.outputs = list(map(self._end, ends[_GRAPH_OUTPUT]))
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self._readers[name].append(node)

    def readers(self, *tensors: str) -> list[Node]:
        return [node for name in tensors for node in self._readers.get(name, ())]

    def writers(self, *tensors: str) -> list[Node]:
        return [self.producers[name] for name in tensors if name in self.producers]

    def _nodes(self, graph: Field) -> Iterator[Node]:
        contents = self._split(graph)
        for tensor in map(self._split, contents[_GRAPH_INITIALIZER]):
            name = self._text(tensor.pop(_TENSOR_NAME, []))
            self.initializers[name] = self._identity([one for group in tensor.values() for one in group])
        for node in map(self._split, contents[_GRAPH_NODE]):
            inputs, outputs = (
                tuple(name for one in node[side] if (name := self._text([one]))) for side in (_NODE_INPUT, _NODE_OUTPUT)
            )
            pairs = (string_pair(self._buffer, entry) for entry in node[_NODE_METADATA])
            yield Node(
                self._text(node[_NODE_NAME]),
                self._text(node[_NODE_KIND]),
                inputs,
                outputs,
                self._identity(node[_NODE_ATTRIBUTE]),
                self._text(node[_NODE_DOC]),
                {key: str(value, errors="replace") for key, value in pairs},
            )
            for nested in self._split(*node[_NODE_ATTRIBUTE])[_ATTRIBUTE_GRAPH]:
                yield from self._nodes(nested)

    def _end(self, field: Field) -> End:
        value = self._split(field)
        tensor = self._split(*self._split(*value[_VALUE_TYPE])[_TYPE_TENSOR])
        dims = map(self._split, self._split(*tensor[_TYPE_SHAPE])[_SHAPE_DIM])
        shape = tuple(self._number(dim[_DIM_VALUE]) if dim[_DIM_VALUE] else self._text(dim[_DIM_NAME]) for dim in dims)
        return End(self._text(value[_VALUE_NAME]), self._number(tensor[_TYPE_ELEMENT]), shape)

    def _split(self, *messages: Field | None) -> dict[int, list[Field]]:
        """The fields of the messages, by number."""
        found: dict[int, list[Field]] = defaultdict(list)
        for message in messages:
            for field in fields(self._buffer, message):
                found[field.number].append(field)
        return found

    def _content(self, found: list[Field]) -> memoryview:
        return self._buffer[found[-1].content : found[-1].end] if found else self._buffer[:0]

    def _text(self, found: list[Field]) -> str:
        return str(self._content(found), errors="replace")

    def _number(self, found: list[Field]) -> int:
        return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(self._content(found)[:10]))

    def _identity(self, found: list[Field]) -> object:
        if sum(field.end - field.start for field in found) > _LARGEST_COMPARED:
            return object()
        return b"".join(self._buffer[field.start : field.end] for field in found)
