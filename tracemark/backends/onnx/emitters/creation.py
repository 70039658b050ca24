"""Sizes and ranges as tensors, and the check of inputs' shapes."""

from tracemark.backends.onnx.emitters.control_flow import require
from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Dim, Op


@emits("size")
def size(w: NodeWriter, op: Op, *, value: Dim) -> str:
    return w.scalar(value)


@emits("bind_size")
def bind_size(w: NodeWriter, op: Op, x: str) -> str:
    w.sizes.define(op.binds[0], x)
    return x


@emits("require_shapes")
def require_shapes(w: NodeWriter, op: Op, *inputs: str, unless_unread: tuple[str, ...]) -> list[str]:
    """One comparison serves for all inputs, so a decoder's many caches cost one node each."""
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
        require(w, op, w.node("Equal", *sides), message=message)
    return []


@emits("range")
def range_(w: NodeWriter, op: Op, *, start: Dim, step: int, length: Dim) -> str:
    return w.node("Range", w.scalar(start), w.scalar(start + length * step), w.scalar(step))
