"""Sums, products and extremes, whole or running, logical reductions, and what all operators with a `dim` share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import is_inexact
from tracemark.ir import Dim, Value, dims
from tracemark.ir.doubling import combining, prefix_scan
from tracemark.ir.ops.activations import widened
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced

Axes: TypeAlias = int | Sequence[int] | None
"""The `dim` argument of a reduction. None, or an empty list, means all axes."""


def axes_of(x: Value, dim: Axes) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis_of(x, one) for one in named) if x.rank else []


def term_count(x: Value, dim: Axes) -> Dim:
    return dims.product(x.shape[axis] for axis in axes_of(x, dim))


def reduced_shape(x: Value, dim: Axes, keepdim: bool) -> list[Dim]:
    axes = axes_of(x, dim)
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]


def reduce(b: LoweringBuilder, kind: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    if not x.rank:
        return x
    return b.reshape(b.build(kind, x, axes=axes_of(x, dim)).result, reduced_shape(x, dim, keepdim))


def along(b: LoweringBuilder, x: Value, dim: int | None) -> tuple[Value, int]:
    """Return the tensor and the axis to work along. With no `dim`, or for a 0-d tensor, the tensor is flattened."""
    return (b.flatten(x), 0) if dim is None or not x.rank else (x, axis_of(x, dim))


def as_numbers(b: LoweringBuilder, x: Value) -> Value:
    """Cast bools to 0 and 1, so that they can be ordered. Other dtypes stay as they are."""
    return b.cast(x, torch.int32) if x.dtype == torch.bool else x


def _accumulated(b: LoweringBuilder, x: Value, dtype: torch.dtype | None) -> Value:
    """Cast `x` to the dtype of its sum or product."""
    return b.cast(x, dtype or (x.dtype if is_inexact(x.dtype) else torch.int64))


def _extreme(kind: str, b: LoweringBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return b.cast(reduce(b, kind, as_numbers(b, x), dim, keepdim), x.dtype)


amax = partial(_extreme, "reduce_max")
amin = partial(_extreme, "reduce_min")


def require_terms(b: LoweringBuilder, x: Value, dim: Axes) -> None:
    """Have a run fail if a reduced axis is empty, as eager's extremes do. torch's own decompositions are exempt."""
    for size in (x.shape[axis] for axis in axes_of(x, dim) if not b.context.active_calls):
        if not dims.at_most(1, size):
            b.assume(1, "<=", size)


def _checked_extreme(kind: str, b: LoweringBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    require_terms(b, x, dim)
    return _extreme(kind, b, x, dim, keepdim)


lowers("aten.amax", "aten.max.default")(partial(_checked_extreme, "reduce_max"))
lowers("aten.amin", "aten.min.default")(partial(_checked_extreme, "reduce_min"))


@lowers("aten.aminmax", "aten._aminmax")
def aminmax(b: LoweringBuilder, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    require_terms(b, x, dim)
    return amin(b, x, dim, keepdim), amax(b, x, dim, keepdim)


def _extreme_position(kind: str, b: LoweringBuilder, x: Value, dim: int | None, keepdim: bool) -> Value:
    rows, axis = along(b, as_numbers(b, x), dim)
    return b.reshape(b.build(kind, rows, axis=axis).result, reduced_shape(x, dim, keepdim))


argmax = lowers("aten.argmax")(partial(_extreme_position, "argmax"))
argmin = lowers("aten.argmin")(partial(_extreme_position, "argmin"))
lowers("aten.max.dim")(lambda *arguments: (_checked_extreme("reduce_max", *arguments), argmax(*arguments)))
lowers("aten.min.dim")(lambda *arguments: (_checked_extreme("reduce_min", *arguments), argmin(*arguments)))


def _logical(kind: str, b: LoweringBuilder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    # Unlike the other reductions, `any` and `all` reduce nothing when the list of axes is empty.
    truth = b.cast(x, torch.bool)
    if not isinstance(dim, Sequence) or dim:
        truth = b.greater(reduce(b, kind, as_numbers(b, truth), dim, keepdim), 0)
    return b.cast(truth, torch.uint8) if x.dtype == torch.uint8 else truth


any_ = lowers("aten.any", "aten._is_any_true")(partial(_logical, "reduce_max"))
all_ = lowers("aten.all", "aten._is_all_true")(partial(_logical, "reduce_min"))


@lowers("aten.sum")
def sum_(
    b: LoweringBuilder, x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    terms = _accumulated(b, x, dtype)
    return b.cast(reduce(b, "reduce_sum", as_numbers(b, terms), dim, keepdim), terms.dtype)


@lowers("aten.nansum")
def nansum(b: LoweringBuilder, x: Value, dim: Axes, keepdim: bool, *, dtype: torch.dtype | None) -> Value:
    return sum_(b, b.where(b.is_nan(x), 0.0, x) if x.dtype.is_floating_point else x, dim, keepdim, dtype=dtype)


@lowers("aten.count_nonzero")
def count_nonzero(b: LoweringBuilder, x: Value, dim: Axes) -> Value:
    return sum_(b, b.cast(x, torch.bool), dim)


@lowers("aten.mean")
def mean(
    b: LoweringBuilder, x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return reduce(b, "reduce_mean", b.cast(x, dtype or x.dtype), dim, keepdim)


def _fold(b: LoweringBuilder, kind: str, identity: int, x: Value, dim: Axes, keepdim: bool) -> Value:
    """Reduce integers exactly, by repeating an elementwise op."""
    totals = x
    for axis in axes_of(x, dim):
        if not dims.at_most(1, x.shape[axis]):
            totals = b.concat([b.full(with_axis_replaced(totals.shape, axis, 1), identity, x.dtype), totals], axis)
        totals = b.unsqueeze(b.select(prefix_scan(b, totals, axis, combining(kind)), axis, -1), axis)
    return b.reshape(totals, reduced_shape(x, dim, keepdim))


@lowers("aten.prod")
def prod(
    b: LoweringBuilder, x: Value, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    factors = _accumulated(b, x, dtype)
    if is_inexact(factors.dtype):
        return reduce(b, "reduce_prod", factors, dim, keepdim)
    return b.cast(_fold(b, "mul", 1, as_numbers(b, factors), dim, keepdim), factors.dtype)


@lowers("aten.hash_tensor")
def hash_tensor(b: LoweringBuilder, x: Value, dim: Axes, *, keepdim: bool, mode: int) -> Value:
    if is_inexact(x.dtype) or mode != 0:
        raise Unsupported("only the XOR hash of integers is supported")
    return b.cast(_fold(b, "bitwise_xor", 0, b.cast(x, torch.int64), dim, keepdim), torch.uint64)


def _primitive(
    reduction: Callable[..., Value], b: LoweringBuilder, x: Value, dim: Axes, *, output_dtype: torch.dtype | None
) -> Value:
    dtype = output_dtype or x.dtype
    return b.cast(reduction(b, b.cast(x, dtype), dim), dtype)


for _target, _reduction in (("prims.sum", sum_), ("prims.prod", prod), ("prims.amax", amax), ("prims.amin", amin)):
    lowers(_target)(partial(_primitive, _reduction))


def _accumulate(kind: str, b: LoweringBuilder, x: Value, dim: int, *, dtype: torch.dtype | None) -> Value:
    terms, axis = along(b, _accumulated(b, x, dtype), dim)
    totals = b.build(kind, widened(b, as_numbers(b, terms)), axis=axis).result
    return b.reshape(b.cast(totals, terms.dtype), x.shape)


lowers("aten.cumsum")(partial(_accumulate, "cumsum"))
lowers("aten.cumprod")(partial(_accumulate, "cumprod"))


def _running_extreme(kind: str, b: LoweringBuilder, x: Value, dim: int) -> tuple[Value, Value]:
    """Return the running extremes, each with the position of the latest element to equal it, or of the latest NaN."""
    rows, axis = along(b, as_numbers(b, x), dim)
    extremes = prefix_scan(b, rows, axis, combining(kind))
    is_record = b.logical_or(b.equal(rows, extremes), b.call(aten.isnan.default, rows))
    records = b.where(is_record, b.iota(rows.shape[axis], axis, rows.rank), 0)
    positions = prefix_scan(b, records, axis, combining("maximum"))
    return b.reshape(b.cast(extremes, x.dtype), x.shape), b.reshape(positions, x.shape)


lowers("aten.cummax")(partial(_running_extreme, "maximum"))
lowers("aten.cummin")(partial(_running_extreme, "minimum"))


@lowers("aten.logcumsumexp", "aten._logcumsumexp")
def logcumsumexp(b: LoweringBuilder, x: Value, dim: int) -> Value:
    rows, axis = along(b, widened(b, x), dim)
    totals = prefix_scan(
        b, rows, axis, lambda inner, earlier, later: inner.call(aten.logaddexp.default, earlier, later)
    )
    return b.reshape(b.cast(totals, x.dtype), x.shape)
