"""Nodes that a user's lowering spells out."""

from typing import Any

from tracemark.backends.onnx.nodes import NodeWriter, emits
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
) -> list[str]:
    if w.namespace.domain_versions.setdefault(domain, version) != version:
        raise Unsupported(f"another node uses the domain {domain} at a different version")
    names = w.nodes(op_type, *operands, outputs=len(types), domain=domain)
    w.graph.nodes[-1].attributes.update(settings)
    return names
