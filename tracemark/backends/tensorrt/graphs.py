"""Reads the types and the signature of any ONNX graph, and cuts it into pieces for the search for a fault."""

from contextlib import suppress

import onnx

from tracemark.backends.build import Part, all_graphs, all_nodes, nodes_in
from tracemark.backends.tensorrt.profiles import names_in
from tracemark.errors import ArtifactError
from tracemark.signatures.signature import Signature, SizeRange, TensorSpec

QUANTIZING_NODES = ("QuantizeLinear", "DequantizeLinear")


def tensor_types(part: Part) -> dict[str, int]:
    """Return the element type of each tensor that the graph states one for. All others take theirs from these."""
    types = {name: weight.onnx_dtype for name, weight in part.weights.items()}
    for graph in all_graphs(part.proto):
        types |= {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
        types |= {one.name: one.data_type for one in graph.initializer}
    for node in all_nodes(part.proto):
        for attribute in node.attribute if node.output else ():
            if attribute.HasField("t"):
                types[node.output[0]] = attribute.t.data_type
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i:
                types[node.output[0]] = attribute.i
    return types


def with_inferred_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its tensors' types inferred, or as it is if it is too malformed for that."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return onnx.shape_inference.infer_shapes(model)
    return model


def first_nodes(model: onnx.ModelProto, count: int) -> onnx.ModelProto:
    """Return a model of the first nodes, whose outputs are what the others would read. It needs the tensors' types."""
    graph = model.graph
    later = {name for node in graph.node[count:] for inner in nodes_in(node) for name in inner.input}
    wanted = later | {output.name for output in graph.output}
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.output)}
    # TensorRT takes these only as part of what follows them.
    names = (name for node in graph.node[:count] if node.op_type not in QUANTIZING_NODES for name in node.output)
    head = onnx.ModelProto()
    head.CopyFrom(model)
    del head.graph.node[count:], head.graph.output[:]
    head.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, types[name], None)
        for name in names
        if name in wanted and types.get(name)
    )
    return head


def onnx_signature(model: onnx.ModelProto, name: str) -> Signature:
    """Return the signature of another exporter's graph, so that it can be given a profile."""
    # Its sizes have no bounds and no examples. One without a name is called after its axis, as in "x_dim0".
    weights = {tensor.name for tensor in model.graph.initializer}
    given = [info for info in model.graph.input if info.name not in weights]
    if odd := [info.name for info in given if not info.type.tensor_type.HasField("shape")]:
        raise ArtifactError(f"the input {odd[0]!r} of {name} is not a tensor of known rank, which TensorRT needs")
    inputs = tuple(map(_spec, given))
    axes = dict.fromkeys(axis for spec in inputs for axis in spec.shape if isinstance(axis, str))
    # "past + new" is no size of its own where both terms are.
    free = [axis for axis in axes if not (names_in(axis) and names_in(axis) <= axes.keys() - {axis})]
    sizes = tuple(SizeRange(axis, 0, None, None) for axis in free)
    return Signature(name, inputs, tuple(map(_spec, model.graph.output)), sizes, ())


def _spec(info: onnx.ValueInfoProto) -> TensorSpec:
    tensor = info.type.tensor_type
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or f"{info.name}_dim{axis}"
        for axis, size in enumerate(tensor.shape.dim)
    )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "unknown"
    return TensorSpec(info.name, dtype, shape)
