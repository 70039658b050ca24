"""Sorting, and the statistics that pick elements by rank. Equal elements always keep their order."""

import math
from functools import partial

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, as_tensor
from tracemark.converter.lowerings.reductions import all_, along, any_, as_numbers, reduced_shape, sum_
from tracemark.ir import Dim, Value, dims
from tracemark.ir.doubling import combining, prefix_scan
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced

_TIES = "torch does not specify which index it gives among equal values"
_POSITIONS = 1
"""The place of the indices among an operator's results."""
_LONGEST_STABLE_MODE = 16
"""The longest row that eager's `mode` sorts by insertion, which is stable."""


def sorted_along(b: LoweringBuilder, x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    values, positions = b.top_k(x, axis=axis, k=x.shape[axis], largest=descending)
    return values, positions


def _refuse_tied_positions(b: LoweringBuilder, ties_are_likely: bool) -> None:
    """Refuse to give indices if ties are likely, since eager's pick among equals is an accident of its algorithm."""
    if ties_are_likely and b.is_read(_POSITIONS):
        raise Unsupported(f"{_TIES}, and this dtype makes ties likely; use sort(stable=True), or only the values")


def _leading(b: LoweringBuilder, x: Value, k: Dim, dim: int, largest: bool) -> tuple[Value, Value]:
    if not x.rank:
        return x, b.tensor(0, torch.int64)
    rows, axis = along(b, as_numbers(b, x), dim)
    values, positions = b.top_k(rows, axis=axis, k=k, largest=largest)
    return b.cast(values, x.dtype), positions


@lowers("aten.topk")
def topk(b: LoweringBuilder, x: Value, k: Dim, dim: int, largest: bool, is_sorted: bool) -> tuple[Value, Value]:
    _refuse_tied_positions(b, not x.dtype.is_floating_point)
    if not is_sorted:
        b.warn("unsorted", "with sorted=False torch does not specify the order, and it may differ from eager's")
    return _leading(b, x, k, dim, largest)


@lowers("aten.sort.default", "aten.sort.stable")
def sort(b: LoweringBuilder, x: Value, dim: int, descending: bool, stable: bool | None = True) -> tuple[Value, Value]:
    return _leading(b, x, x.shape[dim] if x.rank else 1, dim, descending)


lowers("aten.argsort")(lambda *args, **kwargs: sort(*args, **kwargs)[1])


@lowers("aten.kthvalue")
def kthvalue(b: LoweringBuilder, x: Value, k: Dim, dim: int, keepdim: bool) -> list[Value]:
    _refuse_tied_positions(b, not x.dtype.is_floating_point)
    rows, axis = along(b, x, dim)
    smallest = b.top_k(rows, axis=axis, k=k, largest=False)
    return [b.reshape(b.select(one, axis, -1), reduced_shape(x, dim, keepdim)) for one in smallest]


def _count_of_numbers(b: LoweringBuilder, x: Value, axis: int) -> Value:
    """Count the elements that are not NaN. In sorted order, the count is also where the NaNs begin."""
    return sum_(b, b.logical_not(b.is_nan(x)), axis, keepdim=True)


def _median(skips_nan: bool, b: LoweringBuilder, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """Return the median and its index. Of two middle elements, the median is the lower."""
    rows, axis = along(b, x, dim)
    length = rows.shape[axis]
    rank = b.full(with_axis_replaced(rows.shape, axis, 1), (length - 1) // 2, torch.int64)
    if x.dtype.is_floating_point:
        numbers = _count_of_numbers(b, rows, axis)
        if skips_nan:
            rank = b.where(b.equal(numbers, 0), rank, b.div(b.sub(numbers, 1), 2))
        else:
            rank = b.where(b.less(numbers, length), numbers, rank)
    shape = reduced_shape(x, dim, keepdim)
    return [b.reshape(b.gather_elements(one, rank, axis=axis), shape) for one in sorted_along(b, rows, axis)]


def _median_of_all(skips_nan: bool, b: LoweringBuilder, x: Value) -> Value:
    elements = b.flatten(x)
    if not dims.at_most(1, elements.shape[0]):
        # The median of nothing is NaN, so one stands in exactly when there is nothing.
        stand_in = b.cast(b.full([1 - dims.minimum(elements.shape[0], 1)], math.nan, torch.float32), x.dtype)
        elements = b.concat([elements, stand_in], 0)
    return _median(skips_nan, b, elements, 0, False)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    lowers(f"aten.{_name}.dim")(partial(_median, _skips_nan))
    lowers(f"aten.{_name}.default")(partial(_median_of_all, _skips_nan))


@lowers("aten.mode")
def mode(b: LoweringBuilder, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """Return the smallest of the most frequent values, and its last position."""
    rows, axis = along(b, as_numbers(b, x), dim)
    if b.is_read(_POSITIONS) and not dims.at_most(rows.shape[axis], _LONGEST_STABLE_MODE):
        _refuse_tied_positions(b, x.dtype not in (torch.float32, torch.float64))
        b.warn("ties", f"{_TIES}, so it may differ from eager's")
    values, positions = sorted_along(b, rows, axis)
    ranks = b.iota(rows.shape[axis], axis, rows.rank)
    previous = b.gather(values, b.sub(b.iota(rows.shape[axis]), 1), axis=axis)
    run_starts = prefix_scan(b, b.where(b.equal(values, previous), 0, ranks), axis, combining("maximum"))
    longest_end = b.argmax(b.sub(ranks, run_starts), axis=axis)
    shape = reduced_shape(x, dim, keepdim)
    value, position = (b.reshape(b.gather_elements(one, longest_end, axis=axis), shape) for one in (values, positions))
    return [b.cast(value, x.dtype), position]


def _quantile(
    skips_nan: bool, b: LoweringBuilder, x: Value, q: Argument, dim: int | None, keepdim: bool, *, interpolation: str
) -> Value:
    levels = as_tensor(b, q, x.dtype)
    if isinstance(q, Value):
        is_valid = b.logical_and(b.less_equal(0.0, levels), b.less_equal(levels, 1.0))
        b.require(all_(b, is_valid), message="quantile() takes q from 0 to 1")
    rows, axis = along(b, x, dim)
    rows, last = b.move_axis(rows, axis, -1), rows.rank - 1
    values, _ = sorted_along(b, rows, last)
    if skips_nan:
        ranks = b.mul(b.flatten(levels), b.cast(b.maximum(b.sub(_count_of_numbers(b, rows, last), 1), 0), x.dtype))
    else:
        top = b.tensor(rows.shape[last] - 1, x.dtype)
        ranks = b.where(any_(b, b.is_nan(rows), last, keepdim=True), top, b.mul(b.flatten(levels), top))

    def pick(rounding: str) -> Value:
        return b.build(
            "gather_elements", values, b.cast(b.build(rounding, ranks).result, torch.int64), axis=last
        ).result

    if rounding := {"lower": "floor", "higher": "ceil", "nearest": "round"}.get(interpolation):
        picked = pick(rounding)
    else:
        weights = b.sub(ranks, b.floor(ranks)) if interpolation == "linear" else b.full(ranks.shape, 0.5, x.dtype)
        picked = b.call(aten.lerp.Tensor, pick("floor"), pick("ceil"), weights)
    return b.reshape(b.move_axis(picked, last, 0), (*levels.shape, *reduced_shape(x, dim, keepdim)))


lowers("aten.quantile")(partial(_quantile, False))
lowers("aten.nanquantile")(partial(_quantile, True))
