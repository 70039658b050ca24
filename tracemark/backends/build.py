"""Defines `Build`: the ONNX graphs, states and debug table of an artifact, in memory.

Compiling a module gives a build, and so does reading a saved artifact. Every writer takes one.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from tracemark.debuginfo.records import frames_in
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, PackedFile, State, StoredGraph
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.onnx.file import METADATA_KEYS
from tracemark.signatures.signature import Route, Signature
from tracemark.support.mapped_files import mapped_files, unchanged

_KNOWN_DTYPES = helper.get_all_tensor_dtypes()
_PACKED = re.compile(r"[a-z]+([246])(_.*)?")
"""Matches the dtypes of less than a byte, which are named after their bits, as int4 and float4_e2m1fn are."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A large tensor whose bytes are read only when they are written. Weights with equal keys have equal bytes."""

    key: Hashable
    onnx_dtype: int = field(compare=False)
    shape: tuple[int, ...] = field(compare=False)
    nbytes: int = field(compare=False)
    read: Callable[[], bytes | memoryview] = field(compare=False)

    def header(self, name: str) -> onnx.TensorProto:
        return onnx.TensorProto(name=name, data_type=self.onnx_dtype, dims=self.shape)

    def external(self, name: str, location: str, offset: int) -> onnx.TensorProto:
        tensor = self.header(name)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", self.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        return tensor


@dataclass(frozen=True, slots=True)
class Part:
    """One ONNX graph. `proto` holds only the small initializers, and each writer decides where the `weights` go."""

    signature: Signature
    proto: onnx.ModelProto
    weights: Mapping[str, Weight]

    def with_weights_at(self, place: Callable[[str, Weight], tuple[str, int]]) -> onnx.ModelProto:
        """Return the whole model, with each weight as external data at the file and offset that `place` gives."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        proto.graph.initializer.extend(one.external(name, *place(name, one)) for name, one in self.weights.items())
        return proto


@dataclass(frozen=True, slots=True)
class Build:
    """A compiled program: its graphs, and for each entry point the route, which is the order to run them in."""

    routes: tuple[Route, ...]
    parts: Mapping[str, Part]
    states: tuple[State, ...]
    table: DebugTable
    provider: str = ""
    """The execution provider that the graphs were compiled for, as ONNX Runtime spells it. Empty for the CPU."""
    files: tuple[PackedFile, ...] = ()
    """The files that go inside an asset."""

    def table_of(self, part: str) -> DebugTable:
        """Return the debug table, cut down to the records and source files of one part."""
        records = tuple(record for record in self.table.records if record.identifier == part)
        named = {frame.file_name for frame in frames_in(records)}
        sources = {name: file for name, file in self.table.sources.items() if name in named}
        return replace(self.table, records=records, sources=sources)


def read_build(artifact: Artifact) -> Build:
    parts = {name: read_part(part.signature, part.graph()) for name, part in artifact.parts.items()}
    return Build(artifact.routes, parts, artifact.states, artifact.table, artifact.provider, artifact.packed_files)


def read_part(signature: Signature, graph: StoredGraph) -> Part:
    """Read a stored graph as a part. The main graph's weights stay in the mapped file."""
    proto, weights = parse_graph(graph), {}
    for index, tensor in reversed(list(enumerate(proto.graph.initializer))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            weights[tensor.name] = _external_weight(tensor, graph)
            del proto.graph.initializer[index]
    for tensor in _inner_tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = bytes(_external_weight(tensor, graph).read())
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    for entry in [entry for entry in proto.metadata_props if entry.key in METADATA_KEYS]:
        proto.metadata_props.remove(entry)
    return Part(signature, proto, dict(reversed(weights.items())))


def parse_graph(stored: StoredGraph) -> onnx.ModelProto:
    """Parse a stored graph with onnx. Raise `ArtifactError` for damage that would break the code that walks it."""
    try:
        model = onnx.ModelProto.FromString(stored.model)
    except DecodeError as error:
        raise ArtifactError(f"{stored.source} is damaged: it is not a whole ONNX model") from error
    if fault := next(_graph_faults(model.graph, stored), None):
        raise ArtifactError(f"{stored.source} is damaged: {fault}")
    return model


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in _subgraphs(node))]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of the model, including those of its subgraphs and functions."""
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        yield from nodes_in(node)


def nodes_in(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield the node, and the nodes of its subgraphs at any depth."""
    yield node
    for graph in _subgraphs(node):
        for inner in graph.node:
            yield from nodes_in(inner)


def tensors_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the node's inputs, and then what its subgraphs read from outside."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        own = {one.name for one in graph.input} | {one.name for one in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        yield from dict.fromkeys(name for inner in graph.node for name in tensors_read(inner) if name not in own)


def rename_tensors(model: onnx.ModelProto, aliases: Mapping[str, str]) -> None:
    for graph in all_graphs(model):
        for info in (*graph.input, *graph.output, *graph.value_info):
            info.name = aliases.get(info.name, info.name)
        for tensor in graph.initializer:
            tensor.name = aliases.get(tensor.name, tensor.name)
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [aliases.get(name, name) for name in names]


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _graph_faults(graph: onnx.GraphProto, stored: StoredGraph) -> Iterator[str]:
    infos = (*graph.input, *graph.output, *graph.value_info)
    names = [one.name for one in infos] + [one.name for one in graph.initializer]
    names += (size.dim_param for one in infos for size in one.type.tensor_type.shape.dim)
    for node in graph.node:
        names += (node.name, node.op_type, *node.input, *node.output, *(one.name for one in node.attribute))
        if not any(node.output):
            yield f"the node {node.name!r} has no output"
        for inner in _subgraphs(node):
            yield from _graph_faults(inner, stored)
    # Protobuf gives such a string as bytes.
    if not all(isinstance(name, str) for name in names):
        yield "a name is not UTF-8 text"
    for tensor in graph.initializer:
        if tensor.data_type not in _KNOWN_DTYPES or not _fits_its_data(tensor, stored):
            yield f"the weight {tensor.name!r} does not have the data that its dtype and shape call for"


def _fits_its_data(tensor: onnx.TensorProto, stored: StoredGraph) -> bool:
    count, where = math.prod(tensor.dims), {entry.key: entry.value for entry in tensor.external_data}
    if min(tensor.dims, default=0) < 0 or bool(where) != (tensor.data_location == onnx.TensorProto.EXTERNAL):
        return False
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    bits = int(packed[1]) if (packed := _PACKED.fullmatch(dtype.name)) else 8 * dtype.itemsize
    if where:
        nbytes = int(where.get("length", len(stored.data[where["location"]]) - int(where.get("offset", 0))))
    elif tensor.HasField("raw_data"):
        nbytes = len(tensor.raw_data)
    else:
        return not count or bool(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    return nbytes == -(-count * bits // 8)


def _external_weight(tensor: onnx.TensorProto, graph: StoredGraph) -> Weight:
    where = {entry.key: entry.value for entry in tensor.external_data}
    data, start = graph.data[where["location"]], int(where.get("offset", 0))
    length = int(where.get("length", len(data) - start))

    def read() -> bytes:
        with unchanged(mapped_files([data])):
            return bytes(data[start : start + length])

    return Weight((where["location"], start, length), tensor.data_type, tuple(tensor.dims), length, read)


def _inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the tensors of attributes and nested graphs, which other exporters may store externally too."""
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in _subgraphs(node) for tensor in graph.initializer)
