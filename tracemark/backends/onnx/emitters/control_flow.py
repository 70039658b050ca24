"""Branches, loops and run-time checks."""

import torch

from tracemark.backends.onnx.nodes import NodeGraph, NodeWriter, emits
from tracemark.debuginfo.node_names import check_name
from tracemark.ir import Dim, Graph, Op, Shape, TensorType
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
    # After no steps at all, ONNX Runtime does not know the rows' sizes. `onnx.reference` joins their first axes.
    stacks = list(zip(names, op.results, strict=True))[len(carried) :]
    return [*names[: len(carried)], *(w.node("Reshape", name, w.ints(one.shape), allowzero=1) for name, one in stacks)]


@emits("require")
def require(w: NodeWriter, op: Op, condition: str, *, message: str) -> list[str]:
    _fail_unless(w, condition, message, "a check failed", private=message)
    return []


@emits("require_sizes")
def require_sizes(
    w: NodeWriter, op: Op, *, left: Shape, relation: str, right: Shape, expected: str, reason: str
) -> list[str]:
    holds = w.node("LessOrEqual" if relation == "<=" else "Equal", w.ints(left), w.ints(right))
    _fail_unless(w, holds, f"expected {expected}, as {reason}", f"expected {expected}", reason, is_met=relation != "!=")
    return []


@emits("require_shapes")
def require_shapes(w: NodeWriter, op: Op, *inputs: str, unless_unread: tuple[str, ...]) -> list[str]:
    """Check that the inputs agree on their sizes. One comparison serves for all, so each cache costs one node."""
    exempt = set(unless_unread) - w.sizes.names_read
    found, expected, sizes = [], [], {}
    for name, value in zip(inputs, op.operands, strict=True):
        for start, end, lengths in w.sizes.unchecked_axes(name, value.shape, exempt):
            found.append(w.node("Shape", name, start=start, end=end))
            expected.append(lengths)
            sizes.update(dict.fromkeys(str(size) for size in value.shape[start:end] if not isinstance(size, int)))
    if found:
        sides = [w.node("Concat", *side, axis=0) if len(side) > 1 else side[0] for side in (found, expected)]
        message = f"expected the inputs to agree on {', '.join(sizes)}"
        _fail_unless(w, w.node("Equal", *sides), message, message)
    return []


def _fail_unless(w: NodeWriter, flags: str, message: str, public: str, private: str = "", is_met: bool = True) -> None:
    """Add a node that fails unless each flag equals `is_met`, since ONNX has no assertion.

    The debug records get the `message`. The node's name gets the other two texts, and keeps the first when stripped.
    """
    # Reshape refuses a shape of too many elements on every provider, whereas a GPU's Gather takes any index.
    if_true, if_false = (w.ints([1 + (flag != is_met)]) for flag in (True, False))
    # ONNX Runtime runs even the nodes that nothing reads.
    w.node("Reshape", w.ints([0]), w.node("Where", flags, if_true, if_false))
    check = w.graph.nodes[-1]
    check.name, check.metadata["requirement"] = check_name(check.name, public, private), message
