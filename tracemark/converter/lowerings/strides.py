"""Operators that address a tensor's memory rather than its axes.

The IR has no strides, so the layout is the one that the export saw. Only the tensor's own elements can be reached.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tracemark.converter.importer.aliasing import overwrite_view
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.shapes.input_sizes import example_size
from tracemark.ir import Dim, Value, dims
from tracemark.ir.refusals import Unsupported

_OUTSIDE = "it reaches memory outside its operand; apply it to the tensor that owns the memory"


def _traced_operand(b: LoweringBuilder) -> torch.Tensor:
    assert b.node is not None
    operand: Any = b.node.args[0]
    return operand.meta["val"]  # type: ignore[no-any-return]


def _example(size: int | torch.SymInt) -> int:
    if (example := example_size(size)) is None:
        raise Unsupported("it depends on the memory layout of a tensor whose size depends on the data")
    return int(example)


def _memory_order(b: LoweringBuilder) -> list[int]:
    """Return the axes of the current node's first operand, from the outermost in memory to the innermost."""
    operand = _traced_operand(b)
    sizes, strides = list(map(_example, operand.shape)), list(map(_example, operand.stride()))
    order = sorted(range(operand.ndim), key=lambda axis: (-strides[axis], -sizes[axis]))
    for place, axis in enumerate(order):
        if 0 not in sizes and sizes[axis] > 1 and strides[axis] != math.prod(sizes[one] for one in order[place + 1 :]):
            raise Unsupported("it depends on the memory layout of a tensor with gaps or overlaps; clone that first")
    return order


def _memory(b: LoweringBuilder, x: Value) -> Value:
    return b.flatten(b.transpose(x, _memory_order(b)))


@lowers("aten.sym_stride.int")
def stride(b: LoweringBuilder, x: Value, dim: int) -> Dim:
    order = _memory_order(b)
    return dims.product(x.shape[axis] for axis in order[order.index(axis_of(x, dim)) + 1 :])


def _start_in_memory(b: LoweringBuilder) -> int:
    offset = _traced_operand(b).storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_number:
        raise Unsupported("it depends on where a view starts in memory, which varies with the sizes; clone the view")
    return _example(offset)


@lowers("aten.sym_storage_offset")
def storage_offset(b: LoweringBuilder, x: Value) -> int:
    # For a slice at a data-dependent position, the export only asserts that the offset is not negative, so 0 will do.
    assert b.node is not None
    only_checks_sign = all(user.target is operator.ge and user.args[1] == 0 for user in b.node.users)
    return 0 if only_checks_sign else _start_in_memory(b)


@lowers("aten.as_strided", "aten.as_strided_copy")
def as_strided(b: LoweringBuilder, x: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Value:
    memory = _memory(b, x)
    if 0 in shape:
        return b.reshape(b.slice(memory, 0, 0, 0), shape)
    first = 0 if offset is None else offset - _start_in_memory(b)
    last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if not dims.at_most(0, first) or dims.at_most(memory.shape[0], last):
        raise Unsupported(_OUTSIDE)
    positions = b.tensor(first, torch.int64)
    for axis, (size, step) in enumerate(zip(shape, strides, strict=True)):
        positions = b.add(positions, b.mul(b.iota(size, axis, len(shape)), step))
    return b.build("gather", memory, positions, axis=0).result


@lowers("aten.as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    b: LoweringBuilder, x: Value, source: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> Value:
    return overwrite_view(b, x, as_strided(b, x, shape, strides, offset), source)


@lowers("aten.resize", "aten.resize_as")
def resize(b: LoweringBuilder, x: Value, target: Sequence[Dim] | Value) -> Value:
    shape = target.shape if isinstance(target, Value) else tuple(target)
    if b.node and b.node.kwargs.get("memory_format") not in (None, torch.contiguous_format):
        raise Unsupported("resizing into another memory format is not supported")
    if shape == x.shape:
        return x
    count = dims.product(shape)
    if dims.at_most(x.type.numel + 1, count):
        raise Unsupported("it grows the tensor into memory whose contents are unknown")
    b.ensure_at_most(count, x.type.numel)
    return b.reshape(b.slice(_memory(b, x), 0, 0, count), shape)
