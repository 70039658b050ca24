"""Reads an artifact's graphs as linked nodes, each with its record, operands, attributes and result types."""

import hashlib
import math
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from tracemark.backends.build import Weight, read_part
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, State
from tracemark.signatures.signature import Route, TensorSpec

_NUMBERED_NAME = re.compile(r"(constant|val)_\d+(\.\d+)?")
_MOST_SHOWN_VALUES = 8


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that the artifact stores: a weight, or a literal from the source."""

    name: str
    weight: Weight

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, _dtype_name(self.weight.onnx_dtype), self.weight.shape)

    @property
    def is_named(self) -> bool:
        """Whether the constant is named after a parameter or a buffer. The others are only numbered."""
        return not _NUMBERED_NAME.fullmatch(self.name)

    @property
    def literal(self) -> str | None:
        """The values as text, if the constant is a number or a shape that the code spells out."""
        values = None if self.is_named or math.prod(self.weight.shape) > _MOST_SHOWN_VALUES else self.values()
        return None if values is None else _values_text(values.reshape(self.weight.shape))

    def values(self) -> NDArray[Any] | None:
        """Return a flat view of the stored bytes, or None for a dtype that packs several values in a byte."""
        dtype = helper.tensor_dtype_to_np_dtype(self.weight.onnx_dtype)
        is_plain = not dtype.hasobject and dtype.itemsize * math.prod(self.weight.shape) == self.weight.nbytes
        return np.frombuffer(self.weight.read(), dtype) if is_plain else None


class Result(NamedTuple):
    node: "Node"
    position: int


Operand: TypeAlias = Result | Constant | str
"""A string is the name of an input, and is empty for an operand that is left out."""


@dataclass(eq=False, slots=True)
class Node:
    part: str
    record: OperationRecord
    attributes: Mapping[str, str]
    results: tuple[TensorSpec | None, ...]
    operands: list[Operand] = field(default_factory=list)
    """The node's inputs, followed by the results of its nested graphs."""


@dataclass(frozen=True, slots=True)
class Dataflow:
    nodes: list[Node]
    """The nodes in topological order."""
    outputs: dict[str, Operand]


def route_dataflow(artifact: Artifact, route: Route) -> Dataflow:
    """Join the parts of an entry point into one graph."""
    nodes: list[Node] = []
    known: dict[str, Operand] = {}
    for step in route.steps:
        inputs = zip(artifact.parts[step.part].signature.inputs, step.inputs, strict=True)
        flow = part_dataflow(artifact, step.part, {spec.name: known.get(name, name) for spec, name in inputs})
        nodes += flow.nodes
        known.update(zip(step.outputs, flow.outputs.values(), strict=False))
    return Dataflow(nodes, {spec.name: known.get(spec.name, spec.name) for spec in route.signature.outputs})


def recorded_dataflow(artifact: Artifact, route: Route) -> Dataflow:
    """Return unconnected nodes with only their records, which are all that is known of an engine."""
    records = artifact.records()
    return Dataflow([Node(one.part, op, {}, ()) for one in route.steps for op in records[one.part].operations], {})


def part_dataflow(artifact: Artifact, name: str, arguments: Mapping[str, Operand] | None = None) -> Dataflow:
    stored, reader = artifact.parts[name], _Reader(artifact, name)
    try:
        part = read_part(stored.signature, stored.graph())
        weights = {key: Constant(reader.own_name(key), weight) for key, weight in part.weights.items()}
        results = reader.read(part.proto.graph, ChainMap({**weights, **(arguments or {})}))
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise ArtifactError(f"the graph {name!r} of {artifact.path} is damaged, or does not fit its records") from error
    return Dataflow(reader.nodes, dict(zip((one.name for one in part.proto.graph.output), results, strict=True)))


def initial_value(state: State) -> Constant:
    spec, initial = state.spec, state.initial()
    onnx_dtype = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
    return Constant(spec.name, Weight(spec, onnx_dtype, tuple(map(int, spec.shape)), len(initial), lambda: initial))


class _Reader:
    def __init__(self, artifact: Artifact, part: str) -> None:
        self.nodes: list[Node] = []
        self._part = part
        self._hidden = artifact.table.hidden
        self._records = {name: op for op in artifact.records()[part].operations for name in op.outputs if name}

    def own_name(self, name: str) -> str:
        return self._hidden.get(name, name)

    def read(self, graph: onnx.GraphProto, scope: ChainMap[str, Operand]) -> list[Operand]:
        scope.update((one.name, Constant(self.own_name(one.name), _inline_weight(one))) for one in graph.initializer)
        types = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}
        for proto in graph.node:
            record = next((self._records[name] for name in proto.output if name in self._records), None)
            # Another tool may have added the node since the records were written.
            record = record or OperationRecord(-1, proto.name, proto.op_type, tuple(proto.output), (), ())
            attributes = {one.name: _attribute_text(one) for one in proto.attribute if not one.HasField("g")}
            results = tuple(_spec(name, types[name]) if name in types else None for name in proto.output)
            node = Node(self._part, record, attributes, results, [scope.get(name, name) for name in proto.input])
            for nested in sorted((one for one in proto.attribute if one.HasField("g")), key=lambda one: one.name):
                node.operands += self.read(nested.g, scope.new_child(_arguments(nested.g, len(scope.maps))))
            scope.update((name, Result(node, index)) for index, name in enumerate(proto.output) if name)
            self.nodes.append(node)
        return [scope.get(one.name, one.name) for one in graph.output]


def _arguments(body: onnx.GraphProto, depth: int) -> MutableMapping[str, Operand]:
    return {one.name: f"argument {index} of the loop at depth {depth}" for index, one in enumerate(body.input)}


def _inline_weight(tensor: onnx.TensorProto) -> Weight:
    stored = tensor.raw_data or numpy_helper.to_array(tensor).tobytes()
    return Weight(stored, tensor.data_type, tuple(tensor.dims), len(stored), lambda: stored)


def _spec(name: str, type: onnx.TypeProto.Tensor) -> TensorSpec | None:
    if not type.elem_type or not type.HasField("shape"):
        return None
    shape = tuple(one.dim_value if one.HasField("dim_value") else one.dim_param or "?" for one in type.shape.dim)
    return TensorSpec(name, _dtype_name(type.elem_type), shape)


def _dtype_name(onnx_dtype: int) -> str:
    return helper.tensor_dtype_to_np_dtype(onnx_dtype).name


def _attribute_text(attribute: onnx.AttributeProto) -> str:
    match helper.get_attribute_value(attribute):
        case int(number) if attribute.name == "to":
            return _dtype_name(number)
        case float(number):
            return str(np.float32(number))
        case bytes(text):
            return text.decode(errors="backslashreplace")
        case onnx.TensorProto() as tensor if math.prod(tensor.dims) <= _MOST_SHOWN_VALUES:
            return _values_text(numpy_helper.to_array(tensor))
        case onnx.TensorProto() as tensor:
            return f"a tensor with the digest {hashlib.sha256(_inline_weight(tensor).read()).hexdigest()[:12]}"
        case other:
            return str(other)


def _values_text(values: NDArray[Any]) -> str:
    return f"[{', '.join(map(str, values.flat))}]" if values.ndim else str(values[()])
