"""Reads the nodes, inputs and outputs of an ONNX graph, without importing onnx or touching the weights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tracemark.formats.onnx import schema
from tracemark.formats.onnx.protobuf import Message
from tracemark.signatures.signature import Signature
from tracemark.support.arrays import numpy_dtype
from tracemark.support.limits import DEEPEST_NESTING

_LARGEST_COMPARED = 256
_MESSAGES_A_LEVEL = 3
"""The messages that each nested graph adds: a node, its attribute and the graph in that."""


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    name: str
    kind: str
    inputs: tuple[str, ...]
    """The names of the operands. Here and in `outputs`, the optional ones that are left out are skipped."""
    outputs: tuple[str, ...]
    attributes: object
    """A value that is equal for two nodes only if their attributes are."""
    attribute_count: int
    doc: str
    metadata: dict[str, str]
    integers: dict[str, int]
    """The attributes that are single integers, read as unsigned."""
    integer_lists: dict[str, tuple[int, ...]]
    regions: "tuple[Region, ...]"
    """The graphs in its attributes: the branches of an `If`, or the body of a loop."""


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """The main graph or a nested one, without the nodes of the graphs inside it."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for nested in node.regions:
                yield from nested.walk()


@dataclass(frozen=True, slots=True)
class ValueInfo:
    """A tensor's name and type. The element type is ONNX's number, and a dynamic size without a name is ""."""

    name: str
    element_type: int
    shape: tuple[int | str, ...]


class OnnxGraph:
    """A model's nodes, with those of a nested graph after their holder. Malformed bytes raise ValueError."""

    def __init__(self, model: bytes | memoryview) -> None:
        self.initializers: dict[str, object] = {}
        """For each weight, a value that is equal for two weights only if their tensors are."""
        graph = Message.graph_of(model)
        self._graphs: list[Message] = []
        self._weights: dict[str, Message] = {}
        self._returned: set[str] = set()
        self.main = self._region(graph)
        self.nodes = list(self.main.walk())
        inputs = map(_value_info, graph.children(schema.GRAPH_INPUT))
        self.inputs = [one for one in inputs if one.name not in self.initializers]
        self.outputs = list(map(_value_info, graph.children(schema.GRAPH_OUTPUT)))
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                self._readers[name].append(node)

    def readers(self, *tensors: str) -> list[Node]:
        return [node for name in tensors for node in self._readers.get(name, ())]

    def is_returned(self, tensor: str) -> bool:
        return tensor in self._returned

    def writers(self, *tensors: str) -> list[Node]:
        return [self.producers[name] for name in tensors if name in self.producers]

    @cached_property
    def types(self) -> dict[str, ValueInfo]:
        """The type of each weight, and of each other tensor whose rank is stored, in all graphs."""
        lists = schema.GRAPH_INPUT, schema.GRAPH_VALUE_INFO, schema.GRAPH_OUTPUT
        values = (one for graph in self._graphs for number in lists for one in graph.children(number))
        ranked = (one for one in values if _tensor_type(one).fields[schema.TYPE_SHAPE])
        return {info.name: info for info in (*map(_value_info, ranked), *map(_weight_info, self._weights.values()))}

    def values(self, name: str) -> list[Any]:
        """Return the elements of a constant, such as a shape, or nothing if the graph itself does not hold them."""
        tensor = self._weights.get(name)
        if not tensor or not (dtype := schema.DTYPES.get(tensor.integer(schema.TENSOR_TYPE))):
            return []
        return list(np.frombuffer(tensor.contents(schema.TENSOR_RAW_DATA), numpy_dtype(dtype)).tolist())

    def _region(self, graph: Message, depth: int = 0) -> Region:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
        for tensor in graph.children(schema.GRAPH_INITIALIZER):
            unnamed = [number for number in tensor.fields if number != schema.TENSOR_NAME]
            name = tensor.text(schema.TENSOR_NAME)
            self.initializers[name], self._weights[name] = _comparable(tensor, *unnamed), tensor
        self._graphs.append(graph)
        sides = graph.children(schema.GRAPH_INPUT), graph.children(schema.GRAPH_OUTPUT)
        inputs, outputs = (tuple(value.text(schema.VALUE_NAME) for value in side) for side in sides)
        self._returned.update(outputs)
        return Region(inputs, outputs, tuple(self._node(node, depth) for node in graph.children(schema.GRAPH_NODE)))

    def _node(self, node: Message, depth: int) -> Node:
        attributes = node.children(schema.NODE_ATTRIBUTE)
        integers = (one for one in attributes if one.fields[schema.ATTRIBUTE_INTEGER])
        lists = (one for one in attributes if one.fields[schema.ATTRIBUTE_INTEGERS])
        nested = (graph for one in attributes for graph in one.children(schema.ATTRIBUTE_GRAPH))
        return Node(
            node.text(schema.NODE_NAME),
            node.text(schema.NODE_KIND),
            tuple(filter(None, node.texts(schema.NODE_INPUT))),
            tuple(filter(None, node.texts(schema.NODE_OUTPUT))),
            _comparable(node, schema.NODE_ATTRIBUTE),
            len(attributes),
            node.text(schema.NODE_DOC),
            node.pairs(schema.NODE_METADATA),
            {one.text(schema.ATTRIBUTE_NAME): one.integer(schema.ATTRIBUTE_INTEGER) for one in integers},
            {one.text(schema.ATTRIBUTE_NAME): tuple(one.integers(schema.ATTRIBUTE_INTEGERS)) for one in lists},
            tuple(self._region(graph, depth + _MESSAGES_A_LEVEL) for graph in nested),
        )


def tensor_shapes(model: bytes | memoryview) -> dict[str, tuple[int | str, ...]]:
    """Return the shape of each result in the main graph whose type is stored, except scalars and unknown ranks."""
    graph = Message.graph_of(model)
    values = map(_value_info, (*graph.children(schema.GRAPH_VALUE_INFO), *graph.children(schema.GRAPH_OUTPUT)))
    return {value.name: value.shape for value in values if value.shape}


def check_inputs_and_outputs(model: bytes, signature: Signature) -> None:
    """Raise ValueError unless the graph has the signature's inputs, and exactly its outputs in order."""
    graph, sides = Message.graph_of(model), (schema.GRAPH_INPUT, schema.GRAPH_OUTPUT)
    inputs, outputs = ([value.text(schema.VALUE_NAME) for value in graph.children(side)] for side in sides)
    # Another tool may have listed the weights among the inputs.
    if absent := {spec.name for spec in signature.inputs}.difference(inputs):
        raise ValueError(f"there is no input {min(absent)!r}, which the signature has")
    if outputs != (expected := [spec.name for spec in signature.outputs]):
        raise ValueError(f"the outputs are {outputs!s:.200}, and the signature has {expected!s:.200}")


def _tensor_type(value: Message) -> Message:
    return value.child(schema.VALUE_TYPE).child(schema.TYPE_TENSOR)


def _weight_info(tensor: Message) -> ValueInfo:
    shape = tuple(tensor.integers(schema.TENSOR_DIMS))
    return ValueInfo(tensor.text(schema.TENSOR_NAME), tensor.integer(schema.TENSOR_TYPE), shape)


def _value_info(value: Message) -> ValueInfo:
    tensor = _tensor_type(value)
    shape = tuple(
        dim.integer(schema.DIM_VALUE) if dim.fields[schema.DIM_VALUE] else dim.text(schema.DIM_NAME)
        for dim in tensor.child(schema.TYPE_SHAPE).children(schema.SHAPE_DIM)
    )
    return ValueInfo(value.text(schema.VALUE_NAME), tensor.integer(schema.TYPE_ELEMENT), shape)


def _comparable(message: Message, *numbers: int) -> object:
    return message.encoded(*numbers) if message.size(*numbers) <= _LARGEST_COMPARED else object()
