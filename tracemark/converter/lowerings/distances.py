"""Distances between the rows of matrices."""

import math

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.reductions import sum_
from tracemark.converter.lowerings.searching import insertion_points
from tracemark.converter.lowerings.statistics import p_norm
from tracemark.ir import Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import broadcast

_MOST_DIFFERENCES_AT_ONCE = 2**22
_FEWEST_ROWS_FOR_MATMUL = 26
_ALWAYS_MATMUL, _NEVER_MATMUL = 1, 2


def _norms(b: LoweringBuilder, differences: Value, p: float, peak_skips_nan: bool) -> Value:
    if p == 0:
        return sum_(b, b.minimum(b.ceil(b.abs(differences)), 1.0), -1)
    if not math.isinf(p):
        return p_norm(b, differences, p, -1)
    counted = b.where(b.is_nan(differences), 0.0, differences) if peak_skips_nan else differences
    # Rows without features are no distance apart, though their largest difference is -inf.
    return b.build("maximum", p_norm(b, counted, p, -1), 0.0).result


def _by_differences(b: LoweringBuilder, x: Value, y: Value, p: float, peak_skips_nan: bool) -> Value:
    """Takes the rows of `x` one at a time, unless all the differences are known to be few."""
    batch = broadcast(x.shape[:-2], y.shape[:-2])
    if dims.at_most(dims.product((*batch, x.shape[-2], *y.shape[-2:])), _MOST_DIFFERENCES_AT_ONCE):
        return _norms(b, b.sub(b.unsqueeze(x, -2), b.unsqueeze(y, -3)), p, peak_skips_nan)

    def from_row(inner: LoweringBuilder, row: Value) -> list[Value]:
        point = inner.unsqueeze(inner.gather(x, row, axis=x.rank - 2), -2)
        return [_norms(inner, inner.sub(point, y), p, peak_skips_nan)]

    body = b.region([INDEX_SCALAR], from_row)
    return b.move_axis(b.scan(regions=[body], length=x.shape[-2], rows=(body.results[0].type,)), 0, -2)


@lowers("aten.cdist", "aten._cdist_forward")
def cdist(b: LoweringBuilder, x: Value, y: Value, p: float, mode: int | None) -> Value:
    """A matrix product is faster but loses close pairs to cancellation, so it is used only where torch uses it."""
    pair = widened(b, x), widened(b, y)
    has_many_rows = any(dims.at_most(_FEWEST_ROWS_FOR_MATMUL, one.shape[-2]) for one in pair)
    if p == 2 and (mode == _ALWAYS_MATMUL or (mode != _NEVER_MATMUL and has_many_rows)):
        return b.cast(b.call(aten._euclidean_dist.default, *pair), x.dtype)
    return b.cast(_by_differences(b, *pair, p, peak_skips_nan=True), x.dtype)


@lowers("aten.pdist", "aten._pdist_forward")
def pdist(b: LoweringBuilder, x: Value, p: float) -> Value:
    """The part of the distance matrix above its diagonal, row by row."""
    count = x.shape[0]
    rows, pairs = b.iota(count), b.iota(count * (count - 1) // 2)
    left_out = b.div(b.mul(b.add(rows, 1), b.add(rows, 2)), 2)
    row_ends = b.sub(b.mul(b.add(rows, 1), count), left_out)
    positions = b.add(pairs, b.gather(left_out, insertion_points(b, row_ends, pairs, right=True), axis=0))
    distances = _by_differences(b, x, x, p, peak_skips_nan=False)
    return b.build("gather", b.flatten(distances), positions, axis=0).result
