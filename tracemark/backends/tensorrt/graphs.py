"""Reads the types, precisions and signature of any ONNX graph, and cuts it up for the search for a fault.

A network is strongly typed, so no option can give it a precision that its graph lacks.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress

import onnx
from onnx import TensorProto

from tracemark.backends.build import Part, all_graphs, all_nodes, nodes_in
from tracemark.backends.tensorrt.profiles import names_in
from tracemark.errors import ArtifactError, ConversionError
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


_FLOATS: dict[int, str] = {
    TensorProto.DOUBLE: "fp64",
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.FLOAT8E4M3FN: "fp8",
    TensorProto.FLOAT8E4M3FNUZ: "fp8",
    TensorProto.FLOAT8E5M2: "fp8",
    TensorProto.FLOAT8E5M2FNUZ: "fp8",
    TensorProto.FLOAT4E2M1: "fp4",
}
_ALWAYS = {**_FLOATS, TensorProto.INT4: "int4", TensorProto.UINT4: "int4"}
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_ORDER = (*dict.fromkeys(_FLOATS.values()), "int8", "int4")

_DYNAMIC_INT8 = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


def held_precisions(parts: Iterable[Part]) -> tuple[str, ...]:
    """Return the precisions of all tensors, widest first. Bytes count only where they stand for quantised floats."""
    held = set()
    for part in parts:
        types = tensor_types(part)
        held |= {_ALWAYS[one] for one in types.values() if one in _ALWAYS}
        for node in all_nodes(part.proto):
            tensors = (*node.input, *node.output)
            is_scaling = node.op_type in QUANTIZING_NODES
            if node.op_type in _DYNAMIC_INT8 or (is_scaling and any(types.get(name) in _BYTES for name in tensors)):
                held.add("int8")
    return tuple(name for name in _ORDER if name in held)


def check_precision(wanted: str | None, held: Collection[str], name: str) -> None:
    """Require that some tensor has the wanted precision or, for fp32, that none has a lower one."""
    if wanted is None or (set(held) <= {"fp64", "fp32"} if wanted == "fp32" else wanted in held):
        return
    raise ConversionError(
        f"the precision {wanted} cannot be honoured: {name} holds {' and '.join(held) or 'no floating-point'} tensors. "
        f"An engine takes its types from its graph, so convert the model with the precision {wanted} first"
    )


def check_quantization(part: Part) -> None:
    """Refuse a graph with dynamic int8 nodes, which TensorRT lacks."""
    if found := sorted({node.op_type for node in all_nodes(part.proto)}.intersection(_DYNAMIC_INT8)):
        raise ConversionError(
            f"dynamic int8 cannot be honoured: {part.signature.name} holds {' and '.join(found)}, and TensorRT takes "
            "only scales that are fixed when it builds. Use calibrated int8, fp8, or quantised weights alone"
        )
