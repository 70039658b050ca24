"""Works out the oldest release of ONNX Runtime that runs a graph, from what the graph holds."""

from collections.abc import Iterable, Iterator

import onnx

from tracemark.backends.build import all_graphs, all_nodes
from tracemark.formats.providers import CUDA

_OLDEST_SUPPORTED = (1, 24)

_ADDED_IN = {
    (1, 25): {"opset 26", "DeformConv"},
    (1, 26): {"MatMul of a transposed float64"},
    (1, 29): {f"GroupQueryAttention input 10 on {CUDA}"},
    (1, 30): {"GroupQueryAttention attribute causal", f"ScatterElements attribute reduction on {CUDA}"},
    (1, 32): {"opset 27", "opset 28", "GroupQueryAttention input 16", "GroupQueryAttention attribute k_quant_type"},
}
"""The features that each later release brought, of those that Tracemark can write."""


def oldest_onnxruntime(models: Iterable[onnx.ModelProto], provider: str) -> str:
    """Return the oldest supported release that runs all these models on a provider, such as "1.24"."""
    used = {feature for model in models for feature in _features(model)}
    used |= {f"{feature} on {provider}" for feature in used}
    major, minor = max((release for release, added in _ADDED_IN.items() if added & used), default=_OLDEST_SUPPORTED)
    return f"{major}.{minor}"


def _features(model: onnx.ModelProto) -> Iterator[str]:
    yield from (f"opset {one.version}" for one in model.opset_import if not one.domain)
    for node in all_nodes(model):
        yield node.op_type
        yield from (f"{node.op_type} input {position}" for position in range(len(node.input)))
        yield from (f"{node.op_type} attribute {one.name}" for one in node.attribute)
    if any(map(_multiplies_transposed_doubles, all_graphs(model))):
        yield "MatMul of a transposed float64"


def _multiplies_transposed_doubles(graph: onnx.GraphProto) -> bool:
    """Return whether the graph has a product that the optimiser fuses into a kernel that once lacked float64."""
    infos = (*graph.value_info, *graph.output)
    doubles = {one.name for one in infos if one.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE}
    transposed = {node.output[0] for node in graph.node if node.op_type == "Transpose"}
    products = (node for node in graph.node if node.op_type == "MatMul" and node.output[0] in doubles)
    return any(transposed.intersection(node.input) for node in products)
