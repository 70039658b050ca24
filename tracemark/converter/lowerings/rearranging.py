"""Operators that copy elements to other places, or blank some of them."""

from collections.abc import Sequence
from functools import partial

import torch

from tracemark.converter.importer.aliasing import overwrite_view
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.lowerings import views
from tracemark.ir import Dim, Value, dims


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
