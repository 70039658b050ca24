"""Simplifies reshapes, transposes, broadcasts and slices."""

from tracemark.ir import Builder, Op, Rules, Shape, Value
from tracemark.ir.matching import producer

RULES = Rules()


@RULES.on("reshape", "expand", "slice", "pad")
def drop_no_op(b: Builder, op: Op) -> Value | None:
    """`x.reshape(x.shape) -> x`, and likewise for an expand, a slice or a pad that keeps the shape."""
    return op.operands[0] if op.operands[0].shape == op.result.shape else None


@RULES.on("resize")
def drop_resize_to_same_size(b: Builder, op: Op) -> Value | None:
    """`interpolate(x, x.shape[2:], mode="bilinear") -> x`. A cubic one would still spread a NaN."""
    return op.operands[0] if op["mode"] == "linear" and op.operands[0].shape == op.result.shape else None


@RULES.on("reshape")
def merge_reshapes(b: Builder, op: Op) -> Value | None:
    """`x.reshape(a).reshape(b) -> x.reshape(b)`."""
    inner = producer(op.operands[0], "reshape")
    return b.reshape(inner.operands[0], op["shape"]) if inner else None


@RULES.on("expand")
def merge_expands(b: Builder, op: Op) -> Value | None:
    """`x.expand(a).expand(b) -> x.expand(b)`."""
    inner = producer(op.operands[0], "expand")
    return b.expand(inner.operands[0], op["shape"]) if inner else None


@RULES.on("expand")
def expand_that_only_adds_axes(b: Builder, op: Op) -> Value | None:
    """`x.expand(1, *x.shape) -> x.reshape(1, *x.shape)`."""
    (x,) = op.operands
    return b.reshape(x, op["shape"]) if (1,) * (op.result.rank - x.rank) + x.shape == op["shape"] else None


@RULES.on("transpose")
def merge_transposes(b: Builder, op: Op) -> Value | None:
    """`x.permute(p).permute(q) -> x.permute(p[q])`."""
    inner = producer(op.operands[0], "transpose")
    return b.transpose(inner.operands[0], [inner["perm"][axis] for axis in op["perm"]]) if inner else None


@RULES.on("transpose")
def transpose_that_moves_nothing(b: Builder, op: Op) -> Value | None:
    """`x.permute(p) -> x.reshape(...)` where only axes of size 1 change places."""
    (x,) = op.operands
    moved = [axis for axis in op["perm"] if x.shape[axis] != 1]
    return b.reshape(x, op.result.shape) if moved == sorted(moved) else None


@RULES.on("slice")
def merge_slices(b: Builder, op: Op) -> Value | None:
    """`x[a:b][c:d] -> x[a + c : a + d]`."""
    inner = producer(op.operands[0], "slice")
    if not inner or inner["axis"] != op["axis"] or inner["step"] != 1:
        return None
    return b.slice(inner.operands[0], op["axis"], inner["start"] + op["start"], inner["start"] + op["stop"], op["step"])


@RULES.on("concat")
def drop_empty_parts(b: Builder, op: Op) -> Value | None:
    """`cat([x, empty, y]) -> cat([x, y])` and `cat([x]) -> x`."""
    parts = [part for part in op.operands if part.shape[op["axis"]] != 0] or op.operands[:1]
    return b.concat(parts, op["axis"]) if len(parts) < len(op.operands) or len(parts) == 1 else None


@RULES.on()
def broadcast_after_computing(b: Builder, op: Op) -> Value | None:
    """`f(x.expand(shape)) -> f(x).expand(shape)` for an elementwise `f`, which then has less to compute."""
    if not op.definition.elementwise or not any(producer(operand, "expand") for operand in op.operands):
        return None
    if op.kind == "prelu":  # which broadcasts its slope, but not its input
        return None
    operands = [inner.operands[0] if (inner := producer(one, "expand")) else one for one in op.operands]
    return b.expand(b.build(op.kind, *operands, **op.attributes).result, op.result.shape)


@RULES.on("reshape")
def broadcast_after_adding_axes(b: Builder, op: Op) -> Value | None:
    """`x.expand(m, n)[:, None] -> x[:, None].expand(m, 1, n)`, for any reshape that only adds or drops axes of 1."""
    inner = producer(op.operands[0], "expand")
    if not inner or _without_ones(inner["shape"]) != _without_ones(op["shape"]):
        return None
    small = b.with_rank(inner.operands[0], inner.result.rank)
    kept = iter([size for size, full in zip(small.shape, inner["shape"], strict=True) if full != 1])
    return b.expand(b.reshape(small, [1 if size == 1 else next(kept) for size in op["shape"]]), op["shape"])


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
