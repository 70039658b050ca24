"""Sizes and ranges as tensors."""

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Dim, Op


@emits("size")
def size(w: NodeWriter, op: Op, *, value: Dim) -> str:
    return w.scalar(value)


@emits("bind_size")
def bind_size(w: NodeWriter, op: Op, x: str) -> str:
    w.sizes.define(op.binds[0], x)
    return x


@emits("range")
def range_(w: NodeWriter, op: Op, *, start: Dim, step: int, length: Dim) -> str:
    return w.node("Range", w.scalar(start), w.scalar(start + length * step), w.scalar(step))
