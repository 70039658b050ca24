"""Reductions into bins: counts, histograms and segments."""

import math
from collections.abc import Sequence

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor
from tracemark.converter.lowerings.checks import require_all
from tracemark.converter.lowerings.reductions import amax, amin, sum_
from tracemark.converter.lowerings.searching import insertion_points
from tracemark.ir import Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced

_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}
"""For each reduction of segments, its name in `scatter_reduce` and the value that it starts from."""


def _totals(b: LoweringBuilder, count: Dim, bins: Value, weights: Value) -> Value:
    return b.build("scatter_elements", b.full([count], 0, weights.dtype), bins, weights, axis=0, reduction="add").result


@lowers("aten.bincount")
def bincount(b: LoweringBuilder, x: Value, weights: Value | None, minlength: Dim) -> Value:
    bins = b.cast(x, torch.int64)
    b.require(b.less_equal(0, amin(b, bins)), message="bincount() takes no negative values")
    count = b.as_size(b.maximum(b.add(amax(b, bins), 1), minlength), lower=max(dims.bounds(minlength)[0], 0))
    if weights is None:
        return _totals(b, count, bins, b.full(x.shape, 1, torch.int64))
    # For no values eager gives int64 instead, and a graph's dtypes cannot depend on a size.
    b.require(b.less(0, b.tensor(x.shape[0], torch.int64)), message="bincount() with weights needs at least one value")
    return _totals(b, count, bins, weights if weights.dtype == torch.float32 else b.cast(weights, torch.float64))


def _spanning(b: LoweringBuilder, x: Value, margin: float, centre_if_empty: float) -> tuple[Value, Value]:
    """Return the least element and the greatest, each moved outwards by the margin if they are equal."""
    is_empty = b.equal(b.tensor(x.shape[0], torch.int64), 0)
    low, high = (b.where(is_empty, centre_if_empty, extreme(b, x)) for extreme in (amin, amax))
    b.require(b.less(b.maximum(b.abs(low), b.abs(high)), math.inf), message="the histogram's range is not finite")
    widening = b.mul(b.cast(b.equal(low, high), x.dtype), margin)
    return b.sub(low, widening), b.add(high, widening)


def _is_within(b: LoweringBuilder, x: Value, low: Value, high: Value) -> Value:
    return b.build("logical_and", b.less_equal(low, x), b.less_equal(x, high)).result


@lowers("aten.histc")
def histc(b: LoweringBuilder, x: Value, count: int, least: Scalar, most: Scalar) -> Value:
    if x.dtype not in (torch.float32, torch.float64):
        raise Unsupported("torch's own bins for this dtype depend on the device; cast the input to float32")
    if not isinstance(least, int | float) or not isinstance(most, int | float):
        raise Unsupported("its range must be constant")
    x = b.flatten(x)
    low, high = _spanning(b, x, 1.0, least) if least == most else (b.tensor(least, x.dtype), b.tensor(most, x.dtype))
    inside = _is_within(b, x, low, high)
    scaled = b.div(b.mul(b.sub(x, low), count), b.sub(high, low))
    bins = b.minimum(b.cast(b.where(inside, scaled, 0.0), torch.int64), count - 1)
    return b.cast(_totals(b, count, bins, b.cast(inside, torch.int64)), x.dtype)


def _edges(b: LoweringBuilder, x: Value, bins: int | Value, limits: Sequence[float] | None) -> Value:
    if isinstance(bins, Value):
        return bins
    if limits:
        margin = 0.5 * (limits[0] == limits[1])
        return b.constant(torch.linspace(limits[0] - margin, limits[1] + margin, bins + 1, dtype=x.dtype, device="cpu"))
    edges: Value = b.call(aten.linspace.Tensor_Tensor, *_spanning(b, x, 0.5, 0.5), bins + 1, dtype=x.dtype)
    return edges


@lowers("aten.histogramdd")
def histogramdd(
    b: LoweringBuilder,
    x: Value,
    bins: int | Sequence[int | Value],
    limits: Sequence[float] | None,
    weight: Value | None,
    density: bool,
) -> tuple[Value, list[Value]]:
    # The last axis holds the coordinates. A bin includes its left edge, and the last bin its right edge too.
    if not isinstance(rank := x.shape[-1], int):
        raise Unsupported("the number of coordinates must be static")
    all_edges: list[Value] = []
    cells, inside, volumes = b.tensor(0, torch.int64), b.tensor(True, torch.bool), b.tensor(1.0, x.dtype)
    for axis, along_axis in enumerate([bins] * rank if isinstance(bins, int) else bins):
        coordinates = b.flatten(b.select(x, -1, axis))
        edges = _edges(b, coordinates, along_axis, limits and limits[2 * axis : 2 * axis + 2])
        count = edges.shape[0] - 1
        cells = b.add(b.mul(cells, count), insertion_points(b, b.slice(edges, 0, 1, count), coordinates, right=True))
        inside = b.logical_and(inside, _is_within(b, coordinates, b.select(edges, 0, 0), b.select(edges, 0, -1)))
        volumes = b.mul(b.unsqueeze(volumes, -1), b.sub(b.slice(edges, 0, 1, count + 1), b.slice(edges, 0, 0, count)))
        all_edges.append(edges)
    weights = b.where(inside, b.flatten(weight), 0.0) if weight else b.cast(inside, x.dtype)
    totals = b.reshape(b.cast(_totals(b, volumes.type.numel, cells, widened(b, weights)), x.dtype), volumes.shape)
    return b.div(b.div(totals, sum_(b, totals)), volumes) if density else totals, all_edges


@lowers("aten.histogram")
def histogram(
    b: LoweringBuilder,
    x: Value,
    bins: int | Value,
    *,
    range: Sequence[float] | None = None,
    weight: Value | None,
    density: bool,
) -> tuple[Value, Value]:
    totals, (edges,) = histogramdd(b, b.unsqueeze(x, -1), [bins], range, weight, density)
    return totals, edges


@lowers("aten.segment_reduce")
def segment_reduce(
    b: LoweringBuilder,
    x: Value,
    reduction: str,
    *,
    lengths: Value | None,
    indices: Value | None,
    offsets: Value | None,
    axis: int,
    unsafe: bool,
    initial: Scalar | None,
) -> Value:
    axis = axis_of(x, axis)
    if offsets:
        edges = b.cast(offsets, torch.int64)
    elif lengths:
        lengths = b.cast(lengths, torch.int64)
        edges = b.cumsum(
            b.concat([b.full(with_axis_replaced(lengths.shape, axis, 1), 0, torch.int64), lengths], axis), axis=axis
        )
        if not unsafe:
            require_all(b, b.less_equal(0, lengths), "expected no negative lengths")
            require_all(b, b.equal(b.select(edges, axis, -1), x.shape[axis]), "the lengths do not add up")
    else:
        raise Unsupported("it needs lengths or offsets")

    def per_element(one: Value) -> Value:
        return b.reshape(one, one.shape + (1,) * (x.rank - one.rank))

    # The first and last bins collect what lies outside every segment.
    count = edges.shape[axis] - 1
    bins = insertion_points(b, edges, b.expand(b.iota(x.shape[axis]), x.shape[: axis + 1]), right=True)
    name, start = _SEGMENT_REDUCTIONS[reduction]
    wide = widened(b, x)
    starts = b.expand(
        as_tensor(b, start if initial is None else initial, wide.dtype), with_axis_replaced(x.shape, axis, count + 2)
    )
    binned = b.call(aten.scatter_reduce.two, starts, axis, b.expand(per_element(bins), x.shape), wide, name)
    reduced = b.slice(binned, axis, 1, count + 1)
    if reduction == "mean":
        sizes = b.sub(b.slice(edges, axis, 1, count + 1), b.slice(edges, axis, 0, count))
        reduced = b.div(reduced, b.cast(per_element(sizes if initial is None else b.maximum(sizes, 1)), wide.dtype))
    return b.cast(reduced, x.dtype)
