"""Operators that join or repeat tensors."""

from collections.abc import Sequence

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import promoted
from tracemark.converter.lowerings.checks import require_all
from tracemark.ir import Dim, Value
from tracemark.ir.types import replaced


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
    """For each of `length` positions, how many of the boundaries lie at or before it."""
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
    copies = b.expand(b.unsqueeze(x, axis + 1), replaced(x.shape, axis, size, counts))
    return b.reshape(copies, replaced(x.shape, axis, size * counts))
