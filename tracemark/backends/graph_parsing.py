"""Parses a stored graph with onnx, and refuses one that the code which walks it could not trust."""

import math
import re
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from tracemark.backends.graph_walking import subgraphs
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import StoredGraph

_KNOWN_DTYPES = helper.get_all_tensor_dtypes()
_PACKED = re.compile(r"[a-z]+([246])(_.*)?")
"""The dtypes of less than a byte are named after their bits, as int4 and float4_e2m1fn are."""


def parse_graph(stored: StoredGraph) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(stored.model)
    except DecodeError as error:
        raise ArtifactError(f"{stored.source} is damaged: it is not a whole ONNX model") from error
    if fault := next(_graph_faults(model.graph, stored), None):
        raise ArtifactError(f"{stored.source} is damaged: {fault}")
    return model


def _graph_faults(graph: onnx.GraphProto, stored: StoredGraph) -> Iterator[str]:
    infos = (*graph.input, *graph.output, *graph.value_info)
    names = [one.name for one in infos] + [one.name for one in graph.initializer]
    names += (size.dim_param for one in infos for size in one.type.tensor_type.shape.dim)
    for node in graph.node:
        names += (node.name, node.op_type, *node.input, *node.output, *(one.name for one in node.attribute))
        if not any(node.output):
            yield f"the node {node.name!r} has no output"
        for inner in subgraphs(node):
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
