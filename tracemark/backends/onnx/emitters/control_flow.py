"""Branches, loops and run-time checks."""

import torch

from tracemark.backends.onnx.nodes import NodeGraph, NodeWriter, emits
from tracemark.ir import Dim, Graph, Op, TensorType
from tracemark.ir.ops.control_flow import BOOL_SCALAR
from tracemark.ir.ops.creation import INDEX_SCALAR


def _finish(inner: NodeWriter, region: Graph, arguments: list[str]) -> NodeGraph:
    for name, result in zip(inner.write(region, arguments), region.results, strict=True):
        inner.add_output(name, result.type)
    return inner.graph


@emits("cond")
def cond(w: NodeWriter, op: Op, predicate: str, *, types: tuple[TensorType, ...]) -> list[str]:
    taken, otherwise = (_finish(w.nested(), region, []) for region in op.regions)
    return w.nodes("If", predicate, outputs=len(types), then_branch=taken, else_branch=otherwise)


@emits("while_loop")
def while_loop(w: NodeWriter, op: Op, enter: str, *carried: str, types: object = None) -> list[str]:
    inner, (region,) = w.nested(), op.regions
    _, _, *arguments = map(inner.add_input, [INDEX_SCALAR, BOOL_SCALAR, *(one.type for one in region.arguments)])
    return w.nodes("Loop", "", enter, *carried, outputs=len(carried), body=_finish(inner, region, arguments))


@emits("scan")
def scan(w: NodeWriter, op: Op, *carried: str, length: Dim, rows: tuple[TensorType, ...]) -> list[str]:
    inner, (region,) = w.nested(), op.regions
    step, again, *arguments = map(inner.add_input, [INDEX_SCALAR, BOOL_SCALAR, *(one.type for one in op.operands)])
    inner.add_output(again, BOOL_SCALAR)
    body = _finish(inner, region, [step, *arguments])
    names = w.nodes("Loop", w.scalar(length), w.scalar(True, torch.bool), *carried, outputs=len(op.results), body=body)
    # After no steps at all, ONNX Runtime does not know the rows' dynamic sizes.
    return [
        name
        if index < len(carried) or rows[index - len(carried)].is_static
        else w.node("Reshape", name, w.ints(result.shape), allowzero=1)
        for index, (name, result) in enumerate(zip(names, op.results, strict=True))
    ]


@emits("require")
def require(w: NodeWriter, op: Op, condition: str, *, message: str) -> list[str]:
    """Emit a check as a Gather whose index is out of range when the condition fails, since ONNX has no assertion."""
    # ONNX Runtime runs even the nodes that nothing reads.
    w.node("Gather", w.ints([0]), w.cast(w.node("Not", condition), torch.int64))
    w.graph.nodes[-1].metadata["requirement"] = message
    return []
