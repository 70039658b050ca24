"""Running sums, products and extremes."""

from functools import partial

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.reductions import accumulated, along, as_numbers
from tracemark.ir import Value
from tracemark.ir.doubling import combining, running
from tracemark.ir.ops.activations import widened


def _accumulate(kind: str, b: LoweringBuilder, x: Value, dim: int, *, dtype: torch.dtype | None) -> Value:
    terms, axis = along(b, accumulated(b, x, dtype), dim)
    totals = b.build(kind, widened(b, as_numbers(b, terms)), axis=axis).result
    return b.reshape(b.cast(totals, terms.dtype), x.shape)


lowers("aten.cumsum")(partial(_accumulate, "cumsum"))
lowers("aten.cumprod")(partial(_accumulate, "cumprod"))


def _running_extreme(kind: str, b: LoweringBuilder, x: Value, dim: int) -> tuple[Value, Value]:
    """The position is that of the latest element to equal the extreme, or of the latest NaN."""
    rows, axis = along(b, as_numbers(b, x), dim)
    extremes = running(b, rows, axis, combining(kind))
    is_record = b.logical_or(b.equal(rows, extremes), b.call(aten.isnan.default, rows))
    records = b.where(is_record, b.iota(rows.shape[axis], axis, rows.rank), 0)
    positions = running(b, records, axis, combining("maximum"))
    return b.reshape(b.cast(extremes, x.dtype), x.shape), b.reshape(positions, x.shape)


lowers("aten.cummax")(partial(_running_extreme, "maximum"))
lowers("aten.cummin")(partial(_running_extreme, "minimum"))


@lowers("aten.logcumsumexp", "aten._logcumsumexp")
def logcumsumexp(b: LoweringBuilder, x: Value, dim: int) -> Value:
    rows, axis = along(b, widened(b, x), dim)
    totals = running(b, rows, axis, lambda inner, earlier, later: inner.call(aten.logaddexp.default, earlier, later))
    return b.reshape(b.cast(totals, x.dtype), x.shape)
