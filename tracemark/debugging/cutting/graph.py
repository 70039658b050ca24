"""Holds an ONNX graph together with its inputs, and cuts it down to a set of its ops."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import TypeAlias

import onnx
from onnx import helper, numpy_helper

from tracemark.backends.build import Weight, all_graphs, nodes_in, read_part, tensors_read
from tracemark.backends.tensorrt.graphs import with_inferred_types
from tracemark.debugging.attribution import draws_random, records_by_step
from tracemark.debugging.dataflow import Constant
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.onnx.schema import DTYPES
from tracemark.signatures.signature import Route, Step
from tracemark.support.arrays import Array

Value: TypeAlias = Weight
"""A tensor whose bytes are read only when they are needed, be it a weight, an input or a result."""

LARGEST_INLINE = 1024
"""The bytes up to which a tensor is always in the model itself, which is where engines look for axes and shapes."""

_PORTABLE = {number for number, name in DTYPES.items() if not name.startswith("float8")}
"""The element types in which a driver takes and gives arrays."""
_LARGEST_LITERAL = 8


class Source(IntEnum):
    """The most private thing that a tensor was computed from."""

    CODE = 0
    """The numbers that the model's code spells out, and the sizes of tensors."""
    WEIGHTS = 1
    INPUTS = 2


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """A node with its record. It `reads` its operands, and all that its regions take from outside."""

    position: int
    node: onnx.NodeProto
    record: OperationRecord
    reads: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def regions(self) -> dict[str, onnx.GraphProto]:
        return {attribute.name: attribute.g for attribute in self.node.attribute if attribute.HasField("g")}

    @property
    def is_random(self) -> bool:
        return any(draws_random(node.op_type) for node in nodes_in(self.node))

    @property
    def holds_weights(self) -> bool:
        """Whether the node has weights inside it, as those of other exporters may."""
        attributes = (attribute for node in nodes_in(self.node) for attribute in node.attribute)
        return any(
            math.prod(tensor.dims) > _LARGEST_LITERAL for one in attributes for tensor in (one.t, *one.g.initializer)
        )


@dataclass(frozen=True, slots=True)
class PartInfo:
    """What all the cuts of one part have in common. The mappings are by tensor name, and cover its regions too."""

    name: str
    header: onnx.ModelProto
    """The model without its graph."""
    declared: Mapping[str, onnx.TypeProto]
    """The types that the artifact states."""
    types: Mapping[str, onnx.TypeProto]
    """Those, and the ones that can be inferred."""
    records: Mapping[str, OperationRecord]
    hidden: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Graph:
    """A part, a region or a cut of either, with the value of every tensor that its ops read and do not make."""

    part: PartInfo
    ops: tuple[Op, ...]
    inputs: Mapping[str, Value]
    stored: Mapping[str, Value]
    outputs: tuple[str, ...]
    sources: Mapping[str, Source]
    links: Mapping[str, str] = field(default_factory=dict)
    """For a whole part, what the entry point calls each of its inputs and outputs."""
    passed_on: Collection[str] = ()
    """The outputs that are only for later parts."""

    @cached_property
    def makers(self) -> Mapping[str, Op]:
        return {name: op for op in self.ops for name in op.results}

    @cached_property
    def readers(self) -> Mapping[str, Sequence[Op]]:
        readers = defaultdict(list)
        for op in self.ops:
            for name in op.reads:
                readers[name].append(op)
        return dict(readers)

    @property
    def operations(self) -> list[OperationRecord]:
        """The record of each op, followed by those of the ops in its regions."""
        return [_record(self.part, node) for op in self.ops for node in nodes_in(op.node)]

    def given(self, tensor: str) -> Value | None:
        """Return the value of an input or a stored tensor."""
        return self.inputs.get(tensor) or self.stored.get(tensor)

    def ancestors(self, tensor: str) -> set[Op]:
        """Return the ops that a tensor is computed by."""
        return _reached(self._makers_of([tensor]), lambda op: self._makers_of(op.reads))

    def descendants(self, tensors: Iterable[str]) -> set[Op]:
        """Return the ops that depend on any of the tensors."""
        return _reached(self._readers_of(tensors), lambda op: self._readers_of(op.results))

    def is_portable(self, tensor: str) -> bool:
        """Return whether a tensor can be an input or an output, as far as its type is known."""
        type = self.part.types.get(tensor)
        return not (type and type.WhichOneof("value")) or type.tensor_type.elem_type in _PORTABLE

    def cut(self, ops: Iterable[Op], known: Mapping[str, Value], shown: Collection[str] = ()) -> "Graph":
        """Return a graph of these ops, in which `known` values stand for the results of the others.

        An op whose result is needed and is not known is kept too. The outputs are the results that were outputs or
        that a removed op read, and those in `shown`. No other result is, so an engine can fuse what it could before.
        """
        kept = _reached(ops, lambda op: self._makers_of(name for name in op.reads if name not in known))
        ordered = sorted(kept, key=lambda op: op.position)
        for op in reversed(ordered):
            if not any(map(self.is_portable, op.results)) and kept.isdisjoint(self._readers_of(op.results)):
                kept.remove(op)
        ordered = [op for op in ordered if op in kept]
        made, wanted = dict.fromkeys(name for op in ordered for name in op.results), {*self.outputs, *shown}
        leaving = [name for name in made if name in wanted or not kept.issuperset(self.readers.get(name, ()))]
        # Nothing reads the result of a check, but a model needs an output.
        outputs = tuple(filter(self.is_portable, leaving)) or tuple(filter(self.is_portable, made))[-1:]
        inputs: dict[str, Value] = {}
        stored: dict[str, Value] = {}
        for name in dict.fromkeys(name for op in ordered for name in op.reads if name not in made):
            (stored if self._is_constant(name, kept) else inputs)[name] = self.given(name) or known[name]
        return Graph(self.part, tuple(ordered), inputs, stored, outputs, self.sources)

    def region(self, body: onnx.GraphProto, arguments: Sequence[Value], known: Mapping[str, Value]) -> "Graph":
        """Return the region of an op as a graph of its own. `known` has the values that it reads from outside."""
        given = {info.name: value for info, value in zip(body.input, arguments, strict=True)}
        own = {tensor.name: value_of(numpy_helper.to_array(tensor)) for tensor in body.initializer}
        inner = _read_graph(self.part, body, given, own, self.sources)
        inner = replace(inner, inputs={**self.inputs, **given}, stored={**self.stored, **own})
        return inner.cut(inner.ops, {name: value for name, value in known.items() if name not in inner.makers})

    def model(self, place: Callable[[str, Value], tuple[str, int]] | None = None) -> onnx.ModelProto:
        """Return the graph as a model. `place` gives a file and an offset for each large tensor, as external data."""
        model = onnx.ModelProto()
        model.CopyFrom(self.part.header)
        graph = model.graph
        graph.name = "cut"
        graph.node.extend(op.node for op in self.ops)
        for name, value in self.stored.items():
            where = place(name, value) if place and value.nbytes > LARGEST_INLINE else None
            graph.initializer.append(value.external(name, *where) if where else _tensor(value, name))
        for name, value in self.inputs.items():
            type = self.part.types.get(name)
            is_whole = type and type.tensor_type.HasField("shape")
            graph.input.add(
                name=name, type=type if is_whole else helper.make_tensor_type_proto(value.onnx_dtype, value.shape)
            )
        for name in self.outputs:
            graph.output.add(name=name, type=self.part.types.get(name))
        for name in self.makers:
            if name in self.part.declared and name not in self.outputs:
                graph.value_info.add(name=name, type=self.part.declared[name])
        return model

    def _is_constant(self, name: str, kept: set[Op]) -> bool:
        """Return whether to store a tensor that a cut reads, as engines need of shapes and prefer of weights."""
        if self.given(name):
            return name in self.stored
        # Given the sizes, an engine would refuse a branch that does not run at them.
        is_for_regions = any(op.regions for op in self.readers[name] if op in kept)
        return self.sources[name] is not Source.INPUTS and not is_for_regions

    def _makers_of(self, tensors: Iterable[str]) -> Iterator[Op]:
        return (self.makers[name] for name in tensors if name in self.makers)

    def _readers_of(self, tensors: Iterable[str]) -> Iterator[Op]:
        return (op for name in tensors for op in self.readers.get(name, ()))


def read_graphs(artifact: Artifact, route: Route) -> list[Graph]:
    """Return the graph of each step of an entry point. Their `inputs` are still to be filled in, by their `links`."""
    return [
        _read_step(artifact, route, *pair) for pair in zip(route.steps, records_by_step(artifact, route), strict=True)
    ]


def value_of(array: Array) -> Value:
    tensor = numpy_helper.from_array(array)
    data = tensor.raw_data
    return Value(object(), tensor.data_type, array.shape, len(data), lambda: data)


def array_of(value: Value) -> Array:
    return numpy_helper.to_array(_tensor(value, ""))


def _tensor(value: Value, name: str) -> onnx.TensorProto:
    tensor = value.header(name)
    tensor.raw_data = bytes(value.read())
    return tensor


def _read_step(artifact: Artifact, route: Route, step: Step, operations: Sequence[OperationRecord]) -> Graph:
    stored = artifact.parts[step.part]
    part = read_part(stored.signature, stored.graph())
    model = part.proto
    header = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    inferred = with_inferred_types(part.with_weights_at(lambda name, weight: ("", 0)))
    records = {name: op for op in operations for name in op.outputs}
    info = PartInfo(step.part, header, _types(model), _types(inferred), records, artifact.table.hidden)
    weights = {one.name: value_of(numpy_helper.to_array(one)) for one in model.graph.initializer} | {**part.weights}
    inputs, outputs = ([spec.name for spec in side] for side in (part.signature.inputs, part.signature.outputs))
    try:
        graph = _read_graph(info, model.graph, inputs, weights, {})
    except KeyError as error:
        raise ArtifactError(
            f"{artifact.path} is damaged, or was changed after it was saved: it cannot account for the tensor {error}"
        ) from error
    if odd := [name for name in (*inputs, *outputs) if not graph.is_portable(name)]:
        raise UsageError(f"{step.part} takes or gives {odd[0]!r} in a type that cannot be exchanged with an engine")
    links = dict(zip(inputs + outputs, step.inputs + step.outputs, strict=True))
    returned = {spec.name for spec in route.signature.outputs}
    return replace(graph, links=links, passed_on={name for name in outputs if links[name] not in returned})


def _read_graph(
    part: PartInfo,
    proto: onnx.GraphProto,
    inputs: Iterable[str],
    stored: Mapping[str, Value],
    outer: Mapping[str, Source],
) -> Graph:
    sources = {**outer, **dict.fromkeys(inputs, Source.INPUTS)}
    for name, value in stored.items():
        sources[name] = Source.CODE if Constant(part.hidden.get(name, name), value).literal else Source.WEIGHTS
    ops = []
    for position, node in enumerate(proto.node):
        reads, results = tuple(dict.fromkeys(tensors_read(node))), tuple(filter(None, node.output))
        ops.append(op := Op(position, node, _record(part, node), reads, results))
        own = Source.INPUTS if op.is_random else Source.WEIGHTS if op.holds_weights else Source.CODE
        source = max([own, *(sources[name] for name in reads)])
        sources |= dict.fromkeys(results, Source.CODE if node.op_type in ("Shape", "Size") else source)
    return Graph(part, tuple(ops), {}, stored, tuple(one.name for one in proto.output), sources)


def _record(part: PartInfo, node: onnx.NodeProto) -> OperationRecord:
    return part.records[next(filter(None, node.output))]


def _types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    return {
        one.name: one.type for graph in all_graphs(model) for one in (*graph.value_info, *graph.input, *graph.output)
    }


def _reached(start: Iterable[Op], neighbours: Callable[[Op], Iterable[Op]]) -> set[Op]:
    found, pending = set[Op](), list(start)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += neighbours(op)
    return found
