"""Operators that join or repeat tensors, copy their elements to other places, or blank some of them."""

from collections.abc import Sequence
from functools import partial

import torch

from tracemark.converter.importer.aliasing import overwrite_view
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import promoted
from tracemark.converter.lowerings import views
from tracemark.converter.lowerings.checks import require_all
from tracemark.ir import Dim, Value, dims
from tracemark.ir.types import with_axis_replaced


@lowers("aten.cat.default", "aten.concat.default", "aten.concatenate.default", "prims.cat")
def cat(b: LoweringBuilder, tensors: Sequence[Value], dim: int) -> Value:
    parts = promoted(b, *tensors)
    # torch skips an empty 1-d tensor whatever the others' rank.
    return b.concat([part for part in parts if part.shape != (0,)] or parts[:1], dim)


@lowers("aten.stack")
def stack(b: LoweringBuilder, tensors: Sequence[Value], dim: int) -> Value:
    return cat(b, [b.unsqueeze(tensor, dim) for tensor in tensors], dim)


@lowers("aten.repeat", "aten.tile")
def repeat(b: LoweringBuilder, x: Value, counts: Sequence[Dim]) -> Value:
    x = b.with_rank(x, len(counts))
    axes = list(zip((1,) * (x.rank - len(counts)) + tuple(counts), x.shape, strict=True))
    # Each axis is broadcast along a new one in front of it. Axes of size 1 on both sides are left out.
    pairs = [pair for count, size in axes for pair in ((1, count), (size, size)) if pair != (1, 1)]
    copies = b.expand(b.reshape(x, [before for before, _ in pairs]), [after for _, after in pairs])
    return b.reshape(copies, [count * size for count, size in axes])


def run_numbers(b: LoweringBuilder, boundaries: Value, length: Dim) -> Value:
    """Count, for each of `length` positions, how many of the boundaries lie at or before it."""
    zeros, ones = b.full((length + 1,), 0, torch.int64), b.full(boundaries.shape, 1, torch.int64)
    return b.slice(b.cumsum(b.scatter_elements(zeros, boundaries, ones, axis=0, reduction="add"), axis=0), 0, 0, length)


@lowers("aten.repeat_interleave.Tensor")
def repeated_positions(b: LoweringBuilder, counts: Value, *, output_size: Dim | None) -> Value:
    wide = b.cast(counts, torch.int64)
    total = b.reduce_sum(wide, axes=(0,))
    require_all(b, b.less_equal(0, wide), "expected no negative number of repeats")
    if output_size is not None:
        require_all(b, b.equal(total, output_size), "the repeats do not add up to output_size")
    length = b.as_size(total, lower=0) if output_size is None else output_size
    return b.cast(run_numbers(b, b.cumsum(wide, axis=0), length), counts.dtype)


@lowers("aten.repeat_interleave.self_Tensor", "aten.repeat_interleave.self_int")
def repeat_interleave(
    b: LoweringBuilder, x: Value, counts: Value | Dim, dim: int | None, *, output_size: Dim | None
) -> Value:
    x, axis = (b.flatten(x), 0) if dim is None else (x, axis_of(x, dim))
    size = x.shape[axis]
    if isinstance(counts, Value):
        positions = repeated_positions(b, b.expand(b.cast(counts, torch.int64), (size,)), output_size=output_size)
        return b.build("gather", x, positions, axis=axis).result
    copies = b.expand(b.unsqueeze(x, axis + 1), with_axis_replaced(x.shape, axis, size, counts))
    return b.reshape(copies, with_axis_replaced(x.shape, axis, size * counts))


@lowers("aten.flip", "prims.rev")
def flip(b: LoweringBuilder, x: Value, axes: Sequence[int]) -> Value:
    return b.build("flip", x, axes=sorted(axis_of(x, dim) for dim in axes)).result if x.rank and axes else x


@lowers("aten.roll")
def roll(b: LoweringBuilder, x: Value, shifts: Sequence[Dim], axes: Sequence[int]) -> Value:
    if not axes or not x.rank:
        return b.reshape(roll(b, b.flatten(x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        cut = -shift % dims.maximum(size, 1)
        x = b.concat([b.slice(x, axis, cut, size), b.slice(x, axis, 0, cut)], axis)
    return x


def _triangle(b: LoweringBuilder, x: Value, diagonal: Dim, *, upper: bool) -> Value:
    edge, columns = b.add(b.iota(x.shape[-2], 0, 2), diagonal), b.iota(x.shape[-1], 1, 2)
    kept = b.less_equal(edge, columns) if upper else b.less_equal(columns, edge)
    return (b.build("logical_and", kept, x) if x.dtype == torch.bool else b.build("where", kept, x, 0)).result


lowers("aten.tril")(partial(_triangle, upper=False))
lowers("aten.triu")(partial(_triangle, upper=True))


@lowers("aten.slice_scatter")
def slice_scatter(
    b: LoweringBuilder, x: Value, source: Value, dim: int, start: Dim | None, stop: Dim | None, step: Dim
) -> Value:
    return overwrite_view(b, x, views.slice_(b, x, dim, start, stop, step), source)


@lowers("aten.select_scatter")
def select_scatter(b: LoweringBuilder, x: Value, source: Value, dim: int, index: Dim) -> Value:
    return overwrite_view(b, x, b.select(x, dim, index), source)


@lowers("aten.diagonal_scatter")
def diagonal_scatter(b: LoweringBuilder, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    return overwrite_view(b, x, views.diagonal(b, x, offset, first, second), source)


@lowers("aten.diag_embed")
def diag_embed(b: LoweringBuilder, x: Value, offset: int, first: int, second: int) -> Value:
    shape = list(x.shape[:-1])
    for axis in sorted(dim % (x.rank + 1) for dim in (first, second)):
        shape.insert(axis, x.shape[-1] + abs(offset))
    return diagonal_scatter(b, b.full(shape, 0, x.dtype), x, offset, first, second)


@lowers("aten.pixel_shuffle")
def pixel_shuffle(b: LoweringBuilder, x: Value, factor: int) -> Value:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = b.reshape(x, (dims.product(batch) * channels, factor, factor, height, width))
    return b.reshape(b.transpose(blocks, (0, 3, 1, 4, 2)), (*batch, channels, height * factor, width * factor))


@lowers("aten.pixel_unshuffle")
def pixel_unshuffle(b: LoweringBuilder, x: Value, factor: int) -> Value:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = b.reshape(x, (dims.product(batch) * channels, height, factor, width, factor))
    return b.reshape(b.transpose(blocks, (0, 2, 4, 1, 3)), (*batch, channels * factor**2, height, width))


@lowers("aten.channel_shuffle", "aten.native_channel_shuffle")
def channel_shuffle(b: LoweringBuilder, x: Value, groups: Dim) -> Value:
    batch, channels, *space = x.shape
    return b.reshape(b.swap_axes(b.reshape(x, (batch, groups, channels // groups, *space)), 1, 2), x.shape)
