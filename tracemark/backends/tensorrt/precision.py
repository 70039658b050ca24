"""Checks a graph's types. A network is strongly typed, so no option can give it a precision that its graph lacks."""

from collections.abc import Collection, Iterable

from onnx import TensorProto

from tracemark.backends.build import Part, all_nodes
from tracemark.backends.tensorrt.graphs import QUANTIZING_NODES, tensor_types
from tracemark.errors import ConversionError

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
