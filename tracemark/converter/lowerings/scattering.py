"""Writing by index tensors and masks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import Argument, Scalar, as_tensor
from tracemark.converter.lowerings.checks import checked_indices
from tracemark.converter.lowerings.indexing import Selection, as_positions, clamp_subscript, is_mask
from tracemark.ir import Shape, Value, dims
from tracemark.ir.ops.indexing import scatter_slices
from tracemark.ir.types import broadcast, is_half, with_axis_replaced

_REDUCTIONS: dict[str | None, str] = {
    None: "none",
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "mul"),
    "amax": "max",
    "amin": "min",
}
_NEUTRAL_ELEMENTS = {"add": 0, "mul": 1}


def _inverse(perm: Sequence[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]


def _assignable(b: LoweringBuilder, values: Value, rank: int) -> Value:
    """Add or drop leading axes of size 1 to reach this rank, as an assignment does."""
    return b.with_rank(b.reshape(values, values.shape[max(values.rank - rank, 0) :]), rank)


def _put_by_mask(
    b: LoweringBuilder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value | None:
    """Lower a write through one mask as a `where`, which needs no data-dependent size, or else return None.

    That works when the mask is the only index, and all that it selects gets the same values.
    """
    (axis, mask), *others = [(axis, one) for axis, one in enumerate(indices) if one is not None]
    if others or not is_mask(mask):
        return None
    values = _assignable(b, values, x.rank - mask.rank + 1)
    if values.shape[axis] != 1:
        return None
    values = b.reshape(values, with_axis_replaced(values.shape, axis, *[1] * mask.rank))
    chosen = b.reshape(b.cast(mask, torch.bool), mask.shape + (1,) * (x.rank - axis - mask.rank))
    return b.build("where", chosen, b.call(aten.add.Tensor, x, values) if accumulate else values, x).result


def _put_on_leading_axes(b: LoweringBuilder, x: Value, tuples: Value, updates: Value, accumulate: bool) -> Value:
    if not accumulate:
        return b.build("scatter_nd", x, tuples, updates).result
    depth = x.rank - updates.rank + tuples.rank - 1
    count, rows = dims.product(x.shape[:depth]), b.tensor(0, torch.int64)
    for axis in range(depth):
        # Looking the positions up in a table also resolves the negative ones, and rejects those out of range.
        offsets = b.mul(b.iota(x.shape[axis]), dims.product(x.shape[axis + 1 : depth]))
        rows = b.add(rows, b.gather(offsets, b.select(tuples, tuples.rank - 1, axis), axis=0))
    return b.reshape(scatter_slices(b, b.reshape(x, (count, *x.shape[depth:])), 0, rows, updates, "add"), x.shape)


@lowers("aten.index_put", "aten._unsafe_index_put", "aten._index_put_impl")
def index_put(
    b: LoweringBuilder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool, unsafe: bool = False
) -> Value:
    values = b.cast(values, x.dtype)
    if (masked := _put_by_mask(b, x, indices, values, accumulate)) is not None:
        return masked
    selection = Selection.of(b, x, indices)
    perm = selection.indexed_first(x)
    shape = selection.shape + tuple(x.shape[axis] for axis in perm[len(selection.axes) :])
    order = selection.result_order(len(shape))
    wanted, values = [shape[axis] for axis in order], _assignable(b, values, len(shape))
    # A size from the data that cannot be the wanted one has to be 1.
    sizes = [1 if dims.differ(size, other) else size for size, other in zip(values.shape, wanted, strict=True)]
    updates = b.expand(b.reshape(values, sizes), wanted)
    if len(selection.axes) == 1:
        return scatter_slices(b, x, selection.axes[0], selection.positions[0], updates, "add" if accumulate else "none")
    updates = b.transpose(updates, _inverse(order))
    written = _put_on_leading_axes(b, b.transpose(x, perm), selection.tuples(b), updates, accumulate)
    return b.transpose(written, _inverse(perm))


@lowers("aten._unsafe_masked_index_put_accumulate")
def masked_accumulate(
    b: LoweringBuilder, x: Value, mask: Value, indices: Sequence[Value | None], values: Value
) -> Value:
    if 0 in x.shape:
        return x
    return index_put(b, x, clamp_subscript(b, x, indices, keep_negative=True), b.where(mask, values, 0), True)


@lowers("aten.put")
def put(b: LoweringBuilder, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    return b.reshape(index_put(b, b.flatten(x), [b.flatten(indices)], b.flatten(source), accumulate), x.shape)


@lowers("aten.masked_scatter")
def masked_scatter(b: LoweringBuilder, x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast(x.shape, mask.shape)
    taken = b.cumsum(b.flatten(b.expand(b.cast(mask, torch.int64), shape)), axis=0)
    # Counts start from 1. The element in front is what positions before the first true one read, and never keep.
    supply = b.concat([b.full((1,), 0, x.dtype), b.flatten(source)], 0)
    return b.build("where", b.cast(mask, torch.bool), b.reshape(b.gather(supply, taken, axis=0), shape), x).result


def _combine(
    b: LoweringBuilder, x: Value, axis: int, indices: Value, updates: Value, reduce: str | None, include_self: bool
) -> Value:
    if reduce == "mean" and is_half(x.dtype):
        x, updates = b.cast(x, torch.float32), b.cast(updates, torch.float32)
    reduction = _REDUCTIONS[reduce]
    if not include_self:
        # A maximum or a minimum can start from any one of its own terms.
        neutral = _NEUTRAL_ELEMENTS.get(reduction)
        starts = updates if neutral is None else b.full(updates.shape, neutral, x.dtype)
        x = b.scatter_elements(x, indices, starts, axis=axis, reduction="none")
    combined: Value = b.scatter_elements(x, indices, updates, axis=axis, reduction=reduction)
    if reduce != "mean":
        return combined
    own, ones = b.full(x.shape, int(include_self), torch.int64), b.full(updates.shape, 1, torch.int64)
    counts = b.cast(b.maximum(b.scatter_elements(own, indices, ones, axis=axis, reduction="add"), 1), x.dtype)
    mean: Value = b.call(aten.div.Tensor if x.dtype.is_floating_point else aten.floor_divide.default, combined, counts)
    return mean


def _leading_block(b: LoweringBuilder, source: Argument, shape: Shape, dtype: torch.dtype) -> Value:
    """Fit the source of a scatter to the shape of the index. The source may be a number, or a larger tensor."""
    block = as_tensor(b, source, dtype)
    for axis in range(block.rank):
        block = b.slice(block, axis, 0, shape[axis])
    return b.expand(block, shape)


@lowers("aten.scatter", "aten.scatter_reduce")
def scatter(
    b: LoweringBuilder,
    x: Value,
    dim: int,
    indices: Value,
    source: Argument,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    if indices.type.numel == 0:
        return x
    target, axis = b.with_rank(x, 1), axis_of(x, dim)
    indices = b.with_rank(checked_indices(b, indices, target.shape[axis]), 1)
    updates = _leading_block(b, source, indices.shape, x.dtype)
    combined = _combine(b, target, axis, indices, updates, reduce, include_self)
    return b.reshape(b.cast(combined, x.dtype), x.shape)


lowers("aten.scatter_add")(partial(scatter, reduce="add"))


@lowers("aten.index_reduce")
def index_reduce(
    b: LoweringBuilder, x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    positions, source = as_positions(b, indices), b.with_rank(source, 1)
    along_axis = b.reshape(positions, with_axis_replaced((1,) * source.rank, axis_of(x, dim), *positions.shape))
    return scatter(b, x, dim, b.expand(along_axis, source.shape), source, reduce, include_self=include_self)


@lowers("aten.index_add")
def index_add(b: LoweringBuilder, x: Value, dim: int, indices: Value, source: Value, *, alpha: Scalar) -> Value:
    terms = source if alpha == 1 else b.call(aten.mul.Tensor, source, as_tensor(b, alpha, x.dtype))
    return index_reduce(b, x, dim, indices, terms, "sum")


@lowers("aten.index_fill")
def index_fill(b: LoweringBuilder, x: Value, dim: int, indices: Value, source: Argument) -> Value:
    subscript = [*[None] * axis_of(x, dim), as_positions(b, indices)]
    return b.reshape(index_put(b, b.with_rank(x, 1), subscript, as_tensor(b, source, x.dtype), False), x.shape)


@lowers("aten.index_copy")
def index_copy(b: LoweringBuilder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    size = x.shape[axis_of(x, dim)] if x.rank else 1
    return index_fill(b, x, dim, checked_indices(b, indices, size), source)


@lowers("aten.fill_diagonal_")
def fill_diagonal(b: LoweringBuilder, x: Value, fill: Scalar, wrap: bool) -> Any:
    step = sum(dims.product(x.shape[axis + 1 :]) for axis in range(x.rank))
    count = dims.ceil_divide(x.type.numel, step) if wrap else dims.minimum(*x.shape[:2])
    return b.reshape(index_fill(b, b.flatten(x), 0, b.mul(b.iota(count), step), fill), x.shape)
