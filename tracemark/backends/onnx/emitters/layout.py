"""Ops that create, move, gather or scatter elements."""

import math

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Dim, Op, Shape, SymDim, dims
from tracemark.ir.types import is_half

_TO_THE_END = 2**63 - 1

_OP_TYPES = {
    "gather": "Gather",
    "gather_elements": "GatherElements",
    "gather_nd": "GatherND",
    "scatter_nd": "ScatterND",
    "nonzero": "NonZero",
}


def _added_axes(short: Shape, long: Shape) -> list[int] | None:
    """Return the axes of size 1 that `long` has and `short` lacks, or None if the shapes differ in anything else."""
    added, matched = [], 0
    for axis, size in enumerate(long):
        if matched < len(short) and size == short[matched]:
            matched += 1
        elif size == 1:
            added.append(axis)
        else:
            return None
    return added if matched == len(short) else None


def _constant_spelling(before: Shape, after: Shape) -> Shape | None:
    """Spell a target shape without run-time arithmetic, if possible: 0 copies an axis, and -1 is what remains."""
    if 0 in after:
        return None
    copied = [isinstance(size, SymDim) and before[axis : axis + 1] == (size,) for axis, size in enumerate(after)]
    spelled = tuple(
        0 if copy else -1 if isinstance(size, SymDim) else size for copy, size in zip(copied, after, strict=True)
    )
    # Nothing can be inferred beside an axis that turns out empty.
    may_be_empty = any(copy and not dims.at_most(1, size) for copy, size in zip(copied, after, strict=True))
    return spelled if spelled.count(-1) <= (0 if may_be_empty else 1) else None


@emits("reshape")
def reshape(w: NodeWriter, op: Op, x: str, *, shape: Shape) -> str:
    before = op.operands[0].shape
    if before == shape:
        return x
    if added := _added_axes(before, shape):
        return w.node("Unsqueeze", x, w.ints(added))
    if removed := _added_axes(shape, before):
        return w.node("Squeeze", x, w.ints(removed))
    if (spelled := _constant_spelling(before, shape)) is not None:
        return w.node("Reshape", x, w.ints(spelled))
    return w.node("Reshape", x, w.ints(shape), allowzero=1)


@emits("transpose")
def transpose(w: NodeWriter, op: Op, x: str, *, perm: tuple[int, ...]) -> str:
    return w.node("Transpose", x, perm=perm)


@emits("expand")
def expand(w: NodeWriter, op: Op, x: str, *, shape: Shape) -> str:
    if 0 in shape:
        # ONNX Runtime's optimiser takes an Expand from 1 to 0 for one that changes nothing.
        return w.empty(op.result.type)
    before = (1,) * (len(shape) - op.operands[0].rank) + op.operands[0].shape
    return w.node("Expand", x, w.ints(1 if old == new else new for old, new in zip(before, shape, strict=True)))


@emits("concat")
def concat(w: NodeWriter, op: Op, *parts: str, axis: int) -> str:
    return w.node("Concat", *parts, axis=axis)


@emits("slice")
def slice_(w: NodeWriter, op: Op, x: str, *, axis: int, start: Dim, stop: Dim, step: int) -> str:
    size = op.operands[0].shape[axis]

    def position(bound: Dim) -> Dim:
        from_end = bound - size
        if isinstance(bound, SymDim) and isinstance(from_end, int):
            return from_end or _TO_THE_END
        return bound

    steps = [] if step == 1 else [w.ints([step])]
    return w.node("Slice", x, w.ints([position(start)]), w.ints([position(stop)]), w.ints([axis]), *steps)


@emits("flip")
def flip(w: NodeWriter, op: Op, x: str, *, axes: tuple[int, ...]) -> str:
    backwards = w.ints([-1] * len(axes))
    return w.node("Slice", x, backwards, w.ints([-_TO_THE_END] * len(axes)), w.ints(axes), backwards)


@emits("pad")
def pad(w: NodeWriter, op: Op, x: str, fill: str, *, before: Shape, after: Shape) -> str:
    return w.node("Pad", x, w.ints(before + after), fill)


@emits("border_pad")
def border_pad(w: NodeWriter, op: Op, x: str, *, mode: str, before: Shape, after: Shape) -> str:
    return w.node("Pad", x, w.ints(before + after), mode="edge" if mode == "replicate" else mode)


@emits("size")
def size(w: NodeWriter, op: Op, *, value: Dim) -> str:
    return w.scalar(value)


@emits("kept_positions")
def kept_positions(w: NodeWriter, op: Op, *, steady: bool) -> str:
    return w.add_optional_input(op.result.type, 1, "kept positions")


@emits("bind_size")
def bind_size(w: NodeWriter, op: Op, x: str) -> str:
    w.sizes.define(op.binds[0], x)
    return x


@emits("range")
def range_(w: NodeWriter, op: Op, *, start: Dim, step: int, length: Dim) -> str:
    return w.node("Range", w.scalar(start), w.scalar(start + length * step), w.scalar(step))


@emits(*_OP_TYPES)
def direct(w: NodeWriter, op: Op, *operands: str, **attributes: int) -> str:
    return w.node(_OP_TYPES[op.kind], *operands, **attributes)


def _reducing_dtype(dtype: torch.dtype) -> torch.dtype:
    # ONNX Runtime can move 16-bit floats and bools, but lacks reductions for them.
    return torch.float32 if is_half(dtype) else torch.int32 if dtype == torch.bool else dtype


@emits("scatter_elements")
def scatter_elements(w: NodeWriter, op: Op, x: str, indices: str, updates: str, *, axis: int, reduction: str) -> str:
    if reduction == "none":
        return w.node("ScatterElements", x, indices, updates, axis=axis)
    dtype = _reducing_dtype(op.result.dtype)
    if dtype != op.result.dtype:
        x, updates = w.cast(x, dtype), w.cast(updates, dtype)
    result = w.node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    if reduction in ("max", "min") and dtype.is_floating_point:
        # Whether a NaN survives the kernel's comparison depends on the order, so NaNs are tracked on their own.
        old, new = (w.cast(w.node("IsNaN", one), torch.int32) for one in (x, updates))
        met_nan = w.node("ScatterElements", old, indices, new, axis=axis, reduction="max")
        result = w.node("Where", w.cast(met_nan, torch.bool), w.scalar(math.nan, dtype), result)
    return result if dtype == op.result.dtype else w.cast(result, op.result.dtype)
