"""Distinct values, found as runs of equal ones. ONNX's Unique is no help: one NaN makes it merge everything."""

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.lowerings.reductions import all_, as_numbers
from tracemark.converter.lowerings.sorting import sorted_along
from tracemark.ir import Value, dims
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced


def _runs(b: LoweringBuilder, x: Value, axis: int) -> tuple[Value, Value, Value]:
    """Return the first slice of each run of equal slices, the run that each slice is in, and the runs' lengths."""
    length = x.shape[axis]
    positions = b.iota(length)
    other_axes = [other for other in range(x.rank) if other != axis]
    repeats = all_(b, b.equal(x, b.gather(x, b.sub(positions, 1), axis=axis)), other_axes)
    is_start = b.logical_or(b.equal(positions, 0), b.logical_not(repeats))
    least, most = dims.bounds(length)
    count = b.new_size(min(least, 1), most)
    starts = b.reshape(b.nonzero(is_start, binds=(count,)), [count])
    ends = b.slice(b.concat([starts, b.full([1], length, torch.int64)], 0), 0, 1, count + 1)
    return (
        b.gather(x, starts, axis=axis),
        b.sub(b.cumsum(b.cast(is_start, torch.int64), axis=0), 1),
        b.sub(ends, starts),
    )


def _lexicographic_order(b: LoweringBuilder, x: Value, axis: int) -> Value:
    """Return the order of the slices along an axis, by a stable sort on each of their elements from last to first."""
    length, width = x.shape[axis], dims.product(with_axis_replaced(x.shape, axis))
    keys = b.reshape(b.move_axis(as_numbers(b, x), axis, -1), (width, length))
    if width == 1:
        return sorted_along(b, b.flatten(keys), 0)[1]

    def refine(inner: LoweringBuilder, step: Value, order: Value) -> list[Value]:
        key = inner.gather(inner.gather(keys, inner.sub(-1, step), axis=0), order, axis=0)
        return [inner.gather(order, sorted_along(inner, key, 0)[1], axis=0)]

    unsorted = b.iota(length)
    body = b.region([INDEX_SCALAR, unsorted.type], refine)
    return b.build("scan", unsorted, regions=[body], length=width, rows=()).result


def _distinct(b: LoweringBuilder, x: Value, axis: int) -> tuple[Value, Value, Value]:
    order = _lexicographic_order(b, x, axis)
    values, runs, counts = _runs(b, b.gather(x, order, axis=axis), axis)
    return values, b.scatter_elements(runs, order, runs, axis=0, reduction="none"), counts


def _as_requested(
    b: LoweringBuilder, x: Value, results: tuple[Value, Value, Value], with_inverse: bool, with_counts: bool
) -> tuple[Value, Value, Value]:
    values, inverse, counts = results
    nothing = b.full([0], 0, torch.int64)
    return values, b.reshape(inverse, x.shape) if with_inverse else nothing, counts if with_counts else nothing


@lowers("aten._unique2")
def unique(
    b: LoweringBuilder, x: Value, is_sorted: bool, with_inverse: bool, with_counts: bool = False
) -> tuple[Value, Value, Value]:
    return _as_requested(b, x, _distinct(b, b.flatten(x), 0), with_inverse, with_counts)


lowers("aten._unique")(lambda *arguments: unique(*arguments)[:2])


@lowers("aten.unique_dim")
def unique_slices(b: LoweringBuilder, x: Value, dim: int, *flags: bool) -> tuple[Value, Value, Value]:
    # On a CPU, torch gives all three results whichever were asked for.
    return _distinct(b, x, axis_of(x, dim))


@lowers("aten.unique_dim_consecutive")
def consecutive_slices(b: LoweringBuilder, x: Value, dim: int, *flags: bool) -> tuple[Value, Value, Value]:
    return _runs(b, x, axis_of(x, dim))


@lowers("aten.unique_consecutive")
def unique_consecutive(
    b: LoweringBuilder, x: Value, with_inverse: bool, with_counts: bool, dim: int | None
) -> tuple[Value, Value, Value]:
    if dim == -1:
        raise Unsupported("torch.export records a wrong shape for dim=-1; use tracemark.export, or a positive dim")
    if dim is not None:
        return consecutive_slices(b, x, dim)
    return _as_requested(b, x, _runs(b, b.flatten(x), 0), with_inverse, with_counts)
