"""Windows along one axis, read with gathers: the general form of pooling and resampling, for any dtype and size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from tracemark.ir import Builder, Dim, Value
from tracemark.ir.constants import Number
from tracemark.ir.types import is_half, replaced

Sizes: TypeAlias = Sequence[Dim]


def has_layer_kernels(dtype: torch.dtype) -> bool:
    """Runtimes convolve, pool and resize floats of up to 32 bits. Other dtypes take the general form."""
    return dtype == torch.float32 or is_half(dtype)


def per_axis(values: Sizes, count: int) -> list[Dim]:
    """torch lets one number stand for every spatial axis."""
    return list(values) * count if len(values) == 1 else list(values)


def all_static(*groups: Sizes) -> bool:
    return all(isinstance(size, int) for group in groups for size in group)


def aligned(b: Builder, table: Value, x: Value, axis: int) -> Value:
    """A table shaped to broadcast against `x` once its own axes have replaced `axis`."""
    return b.reshape(table, table.shape + (1,) * (x.rank - 1 - axis))


def without_axis(b: Builder, x: Value, axis: int) -> Value:
    return b.reshape(x, replaced(x.shape, axis))


@dataclass(frozen=True, slots=True)
class Windows:
    """Each window holds the positions from its `start` up to its `stop`, `step` apart, and at most `width` of them."""

    start: Value
    stop: Value
    width: Dim
    step: Dim = 1

    def positions(self, b: Builder) -> Value:
        """`[width, windows]`, going on past the stop of a short window."""
        positions: Value = b.add(self.start, b.mul(b.iota(self.width, 0, 2), self.step))
        return positions

    def read(self, b: Builder, x: Value, axis: int, fill: Number) -> Value:
        """`x` with one axis replaced by `[width, windows]`. Short windows are completed with `fill`."""
        positions = self.positions(b)
        inside = b.less(positions, self.stop)
        taps = b.gather(x, b.where(inside, positions, 0), axis=axis)
        filled: Value = b.where(aligned(b, inside, x, axis), taps, fill)
        return filled
