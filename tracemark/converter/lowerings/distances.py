"""Distances between the rows of matrices."""

import math

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.lowerings.searching import insertion_points
from tracemark.converter.lowerings.statistics import p_norm
from tracemark.ir import Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import broadcast

_MOST_DIFFERENCES_AT_ONCE = 2**22
_MOST_ROWS_WITHOUT_MATMUL = 25
_ALWAYS_MATMUL, _NEVER_MATMUL = 1, 2


def _norms(b: LoweringBuilder, differences: Value, p: float) -> Value:
    norms = p_norm(b, differences, p, -1)
    # Rows without features are no distance apart, though their largest difference is -inf.
    return b.build("maximum", norms, 0.0).result if math.isinf(p) else norms


def _by_differences(b: LoweringBuilder, x: Value, y: Value, p: float) -> Value:
    """Takes the rows of `x` one at a time, unless all the differences are known to be few."""
    batch = broadcast(x.shape[:-2], y.shape[:-2])
    if dims.at_most(dims.product((*batch, x.shape[-2], *y.shape[-2:])), _MOST_DIFFERENCES_AT_ONCE):
        return _norms(b, b.sub(b.unsqueeze(x, -2), b.unsqueeze(y, -3)), p)

    def from_row(inner: LoweringBuilder, row: Value) -> list[Value]:
        return [_norms(inner, inner.sub(inner.unsqueeze(inner.gather(x, row, axis=x.rank - 2), -2), y), p)]

    body = b.region([INDEX_SCALAR], from_row)
    return b.move_axis(b.scan(regions=[body], length=x.shape[-2], rows=(body.results[0].type,)), 0, -2)


def _euclidean(b: LoweringBuilder, x: Value, y: Value, mode: int | None) -> Value:
    """A matrix product is faster but loses close pairs to cancellation, so it is used exactly when torch uses it."""

    def by_matmul(inner: LoweringBuilder) -> list[Value]:
        return [inner.call(aten._euclidean_dist.default, x, y)]

    def by_differences(inner: LoweringBuilder) -> list[Value]:
        return [_by_differences(inner, x, y, 2)]

    rows = dims.maximum(x.shape[-2], y.shape[-2])
    if mode == _ALWAYS_MATMUL or dims.at_most(_MOST_ROWS_WITHOUT_MATMUL + 1, rows):
        return by_matmul(b)[0]
    if dims.at_most(rows, _MOST_ROWS_WITHOUT_MATMUL):
        return by_differences(b)[0]
    branches = [b.region([], by_matmul), b.region([], by_differences)]
    has_many_rows = b.greater(b.tensor(rows, torch.int64), _MOST_ROWS_WITHOUT_MATMUL)
    return b.build("cond", has_many_rows, regions=branches, types=(branches[1].results[0].type,), binds=()).result


@lowers(aten.cdist, aten._cdist_forward)
def cdist(b: LoweringBuilder, x: Value, y: Value, p: float, mode: int | None) -> Value:
    pair = widened(b, x), widened(b, y)
    distances = _euclidean(b, *pair, mode) if p == 2 and mode != _NEVER_MATMUL else _by_differences(b, *pair, p)
    return b.cast(distances, x.dtype)


@lowers(aten.pdist, aten._pdist_forward)
def pdist(b: LoweringBuilder, x: Value, p: float) -> Value:
    """The part of the distance matrix above its diagonal, row by row."""
    count = x.shape[0]
    rows, pairs = b.iota(count), b.iota(count * (count - 1) // 2)
    left_out = b.div(b.mul(b.add(rows, 1), b.add(rows, 2)), 2)
    row_ends = b.sub(b.mul(b.add(rows, 1), count), left_out)
    positions = b.add(pairs, b.gather(left_out, insertion_points(b, row_ends, pairs, right=True), axis=0))
    return b.build("gather", b.flatten(cdist(b, x, x, p, _NEVER_MATMUL)), positions, axis=0).result
