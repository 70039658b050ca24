"""The nodes and the ends of an ONNX graph, read without importing onnx and without touching the weights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracemark.debugging.graphs import messages as proto
from tracemark.debugging.graphs.messages import Message
from tracemark.support.limits import DEEPEST_NESTING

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
        self.inputs = [end for end in map(_end, graph.children(proto.GRAPH_INPUT)) if end.name not in self.initializers]
        self.outputs = list(map(_end, graph.children(proto.GRAPH_OUTPUT)))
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
        for tensor in graph.children(proto.GRAPH_INITIALIZER):
            unnamed = [number for number in tensor.fields if number != proto.TENSOR_NAME]
            self.initializers[tensor.text(proto.TENSOR_NAME)] = _identity(tensor, *unnamed)
        for node in graph.children(proto.GRAPH_NODE):
            yield Node(
                node.text(proto.NODE_NAME),
                node.text(proto.NODE_KIND),
                tuple(filter(None, node.texts(proto.NODE_INPUT))),
                tuple(filter(None, node.texts(proto.NODE_OUTPUT))),
                _identity(node, proto.NODE_ATTRIBUTE),
                node.text(proto.NODE_DOC),
                node.pairs(proto.NODE_METADATA),
            )
            for nested in node.child(proto.NODE_ATTRIBUTE).children(proto.ATTRIBUTE_GRAPH):
                yield from self._nodes(nested, depth + _MESSAGES_A_LEVEL)


def tensor_shapes(model: bytes | memoryview) -> dict[str, tuple[int | str, ...]]:
    """The shape of each result in the main graph whose type is stored. Scalars and unknown ranks are left out."""
    graph = Message.graph_of(model)
    values = map(_end, (*graph.children(proto.GRAPH_VALUE_INFO), *graph.children(proto.GRAPH_OUTPUT)))
    return {value.name: value.shape for value in values if value.shape}


def _end(value: Message) -> End:
    tensor = value.child(proto.VALUE_TYPE).child(proto.TYPE_TENSOR)
    shape = tuple(
        dim.integer(proto.DIM_VALUE) if dim.fields[proto.DIM_VALUE] else dim.text(proto.DIM_NAME)
        for dim in tensor.child(proto.TYPE_SHAPE).children(proto.SHAPE_DIM)
    )
    return End(value.text(proto.VALUE_NAME), tensor.integer(proto.TYPE_ELEMENT), shape)


def _identity(message: Message, *numbers: int) -> object:
    return message.encoded(*numbers) if message.size(*numbers) <= _LARGEST_COMPARED else object()
