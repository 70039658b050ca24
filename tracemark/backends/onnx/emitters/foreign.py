"""The nodes that a user's lowering spells out. Those of standard operators are checked against ONNX's definitions."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from tracemark.backends.onnx.nodes import NodeWriter, emits, onnx_dtype
from tracemark.ir import Op, TensorType
from tracemark.ir.refusals import Unsupported


@emits("onnx_node")
def onnx_node(
    w: NodeWriter,
    op: Op,
    *operands: str,
    op_type: str,
    domain: str,
    version: int,
    types: tuple[TensorType, ...],
    settings: tuple[tuple[str, Any], ...],
    omitted: tuple[int, ...],
) -> list[str]:
    inputs = list(operands)
    for position in omitted:
        inputs.insert(position, "")
    if not domain:
        _check_standard_node(op, inputs, operands, w.opset)
    elif w.namespace.domain_versions.setdefault(domain, version) != version:
        raise Unsupported(f"another node uses the domain {domain} at a different version")
    names = w.nodes(op_type, *inputs, outputs=len(types), domain=domain)
    w.graph.nodes[-1].attributes.update(settings)
    return names


def least_opset(op: Op) -> int:
    """Return the first opset that can hold an `onnx_node`."""
    if op["domain"]:
        return 1
    opsets = range(op["version"], onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if onnx.defs.has(op["op_type"], opset)), opsets.start)


def unchanged_since(op: Op, opset: int) -> int:
    """Return the first opset in which an `onnx_node` surely means what it does in this one."""
    return 1 if op["domain"] else max(op["version"], onnx.defs.get_schema(op["op_type"], opset).since_version)


def _check_standard_node(op: Op, inputs: Sequence[str], operands: Sequence[str], opset: int) -> None:
    """Refuse a node that the opset does not define, or whose results are not of the types that the lowering gave."""
    op_type, outputs = op["op_type"], [f"result {index}" for index in range(len(op.results))]
    if not onnx.defs.has(op_type):
        raise Unsupported(f"its lowering asks for {op_type}, which ONNX does not have; give the node's domain")
    if opset < least_opset(op):
        raise Unsupported(f"its lowering's {op_type} node needs opset {least_opset(op)} or later, not {opset}")
    given = {name: _type_proto(value.type) for name, value in zip(operands, op.operands, strict=True)}
    try:
        node = helper.make_node(op_type, inputs, outputs)
        node.attribute.extend(helper.make_attribute(*setting) for setting in op["settings"])
        schema, imports = onnx.defs.get_schema(op_type, opset), [helper.make_opsetid("", opset)]
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, given, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, ValueError) as error:
        raise Unsupported(f"its lowering's {op_type} node is not valid at opset {opset} ({error})") from error
    for name, result in zip(outputs, op.results, strict=True):
        if name in inferred and _conflicts(inferred[name], result.type):
            raise Unsupported(f"its lowering declares {result.type} where {op_type} gives {_text(inferred[name])}")


def _type_proto(type: TensorType) -> onnx.TypeProto:
    shape = [size if isinstance(size, int) else None for size in type.shape]
    return helper.make_tensor_type_proto(onnx_dtype(type.dtype), shape)


def _conflicts(inferred: onnx.TypeProto, declared: TensorType) -> bool:
    tensor = inferred.tensor_type
    if not inferred.HasField("tensor_type") or tensor.elem_type != onnx_dtype(declared.dtype):
        return True
    sizes = zip(tensor.shape.dim, declared.shape, strict=False)
    differ = any(one.HasField("dim_value") and isinstance(size, int) and one.dim_value != size for one, size in sizes)
    return tensor.HasField("shape") and (len(tensor.shape.dim) != declared.rank or differ)


def _text(type: onnx.TypeProto) -> str:
    sizes = [str(one.dim_value) if one.HasField("dim_value") else "?" for one in type.tensor_type.shape.dim]
    return f"{onnx.TensorProto.DataType.Name(type.tensor_type.elem_type)}[{', '.join(sizes)}]"
