"""Computes the digest that ties a profile or a comparison to the artifact that it was made from."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.formats.onnx import schema as proto
from tracemark.formats.onnx.protobuf import Message


def artifact_digest(artifact: Artifact) -> str:
    """Digest the graphs, weights, states and source locations, but not the weights' names, which stripping changes."""
    digest = hashlib.sha256()
    try:
        for piece in _pieces(artifact):
            digest.update(repr(piece).encode())
    except (ValueError, KeyError) as error:
        raise ArtifactError(f"a graph of {artifact.path} is damaged: {error}") from error
    return digest.hexdigest()


def _pieces(artifact: Artifact) -> Iterator[object]:
    yield [zlib.crc32(state.initial()) for state in artifact.states]
    for name, record in artifact.records().items():
        part = artifact.parts[name]
        yield [(spec.dtype, spec.shape) for spec in (*part.signature.inputs, *part.signature.outputs)]
        yield from ((op.name, *map(str, op.source_locations)) for op in record.operations)
        if part.engine:
            yield zlib.crc32(part.engine.plan())
        else:
            graph = part.graph()
            yield from _nodes(Message.graph_of(graph.model), graph.data, {})


def _nodes(graph: Message, data: Mapping[str, memoryview], outer: Mapping[str, object]) -> Iterator[object]:
    """Yield each node, with the contents of the weights that it reads in place of their names."""
    tensors = graph.children(proto.GRAPH_INITIALIZER)
    weights = {**outer, **{tensor.text(proto.TENSOR_NAME): _contents(tensor, data) for tensor in tensors}}
    for node in graph.children(proto.GRAPH_NODE):
        yield node.text(proto.NODE_KIND), [weights.get(name, name) for name in node.texts(proto.NODE_INPUT)]
        for attribute in node.children(proto.NODE_ATTRIBUTE):
            if attribute.fields[proto.ATTRIBUTE_GRAPH]:
                yield from _nodes(attribute.child(proto.ATTRIBUTE_GRAPH), data, weights)
            else:
                yield zlib.crc32(attribute.encoded(*sorted(attribute.fields)))


def _contents(tensor: Message, data: Mapping[str, memoryview]) -> object:
    if where := tensor.pairs(proto.TENSOR_EXTERNAL_DATA):
        stored = data[where["location"]][int(where.get("offset", 0)) :]
        checksum = zlib.crc32(stored[: int(where.get("length", len(stored)))])
    else:
        checksum = zlib.crc32(tensor.contents(*proto.TENSOR_VALUES))
    return tensor.encoded(proto.TENSOR_DIMS, proto.TENSOR_TYPE), checksum
