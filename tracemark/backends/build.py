"""An artifact before it has a container. Emitting makes one, so does reading a file, and every writer takes one."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx

from tracemark.backends.graph_parsing import parse_graph
from tracemark.backends.graph_walking import all_nodes, subgraphs
from tracemark.debuginfo.records import frames_in
from tracemark.formats.artifact import Artifact, State, StoredGraph
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.onnx.file import METADATA_KEYS
from tracemark.signatures.signature import Route, Signature
from tracemark.support.mapped_files import mapped_files, unchanged


@dataclass(frozen=True, slots=True)
class Weight:
    """Bytes that are read only when they are written. Weights with equal keys have equal bytes."""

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
    """`proto` holds only the small initializers. Where the `weights` go is up to the container."""

    signature: Signature
    proto: onnx.ModelProto
    weights: Mapping[str, Weight]

    def with_weights_at(self, place: Callable[[str, Weight], tuple[str, int]]) -> onnx.ModelProto:
        """A whole model, given the location and the offset of each weight."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        proto.graph.initializer.extend(one.external(name, *place(name, one)) for name, one in self.weights.items())
        return proto


@dataclass(frozen=True, slots=True)
class Build:
    routes: tuple[Route, ...]
    parts: Mapping[str, Part]
    states: tuple[State, ...]
    table: DebugTable

    def table_of(self, part: str) -> DebugTable:
        """What a file that holds only this part needs."""
        records = tuple(record for record in self.table.records if record.identifier == part)
        named = {frame.file_name for frame in frames_in(records)}
        sources = {name: file for name, file in self.table.sources.items() if name in named}
        return replace(self.table, records=records, sources=sources)


def read_build(artifact: Artifact) -> Build:
    parts = {name: read_part(part.signature, part.graph()) for name, part in artifact.parts.items()}
    return Build(artifact.routes, parts, artifact.states, artifact.table)


def read_part(signature: Signature, graph: StoredGraph) -> Part:
    """The main graph's weights stay in the mapped file."""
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


def _external_weight(tensor: onnx.TensorProto, graph: StoredGraph) -> Weight:
    where = {entry.key: entry.value for entry in tensor.external_data}
    data, start = graph.data[where["location"]], int(where.get("offset", 0))
    length = int(where.get("length", len(data) - start))

    def read() -> bytes:
        with unchanged(mapped_files([data])):
            return bytes(data[start : start + length])

    return Weight((where["location"], start, length), tensor.data_type, tuple(tensor.dims), length, read)


def _inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Those of attributes and nested graphs, which other exporters may store externally too."""
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)
