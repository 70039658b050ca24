"""Binary search, and the membership test built on it."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, promoted
from tracemark.converter.lowerings.checks import checked_indices
from tracemark.converter.lowerings.reductions import any_, as_numbers
from tracemark.converter.lowerings.sorting import sorted_along
from tracemark.ir import Value, dims
from tracemark.ir.doubling import for_each_power_of_two

_MOST_DIRECT_COMPARISONS = 32
"""The most candidates for which comparing with each is cheaper than sorting and searching them."""

_Precedes: TypeAlias = Callable[[LoweringBuilder, Value, Value], Value]


def _bisect(b: LoweringBuilder, edges: Value, x: Value, precedes: _Precedes) -> Value:
    """Count the edges that come before each element. The edges are one row, or one for each row of `x`."""
    length = edges.shape[-1]

    def halve(inner: LoweringBuilder, _: Value, start: Value, end: Value) -> list[Value]:
        middle = inner.div(inner.add(start, end), 2)
        # A search that has finished may stand past the last edge.
        probe = inner.minimum(middle, length - 1)
        edge = inner.build("gather" if edges.rank == 1 else "gather_elements", edges, probe, axis=edges.rank - 1).result
        onwards = precedes(inner, edge, x)
        return [
            inner.where(onwards, inner.minimum(inner.add(middle, 1), end), start),
            inner.where(onwards, end, middle),
        ]

    whole_row = [b.full(x.shape, bound, torch.int64) for bound in (0, length)]
    return for_each_power_of_two(b, length + 1, whole_row, halve)[0]


def insertion_points(b: LoweringBuilder, edges: Value, x: Value, right: bool) -> Value:
    """Return where each element goes among sorted edges. The test is negated, as in torch, so that NaN goes last."""
    stops = "less" if right else "less_equal"
    return _bisect(b, edges, x, lambda inner, edge, one: inner.logical_not(inner.build(stops, one, edge).result))


@lowers("aten.searchsorted")
def searchsorted(
    b: LoweringBuilder,
    edges: Value,
    x: Argument,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    edges, x = (as_numbers(b, one) for one in promoted(b, edges, x))
    if sorter:
        edges = b.gather_elements(edges, checked_indices(b, sorter, edges.shape[-1]), axis=edges.rank - 1)
    return b.cast(insertion_points(b, edges, x, right or side == "right"), torch.int32 if out_int32 else torch.int64)


@lowers("aten.bucketize")
def bucketize(b: LoweringBuilder, x: Argument, edges: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(b, edges, x, out_int32=out_int32, right=right)


@lowers("aten.isin")
def isin(b: LoweringBuilder, x: Argument, candidates: Argument, *, assume_unique: bool, invert: bool) -> Value:
    x, candidates = promoted(b, x, candidates)
    candidates = b.flatten(candidates)
    if dims.at_most(candidates.shape[0], _MOST_DIRECT_COMPARISONS):
        found = any_(b, b.equal(b.unsqueeze(x, -1), candidates), -1)
    else:
        edges, _ = sorted_along(b, candidates, 0)
        below = _bisect(b, edges, x, lambda inner, edge, one: inner.less(edge, one))
        found = b.less(below, _bisect(b, edges, x, lambda inner, edge, one: inner.less_equal(edge, one)))
    return b.build("logical_not", found).result if invert else found
