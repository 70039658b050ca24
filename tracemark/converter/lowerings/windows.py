"""Windows along one axis, read with gathers: the general form of pooling and resampling, for any dtype and size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from tracemark.ir import Builder, Dim, Value
from tracemark.ir.constants import Number
from tracemark.ir.types import is_half, with_axis_replaced

Sizes: TypeAlias = Sequence[Dim]


def has_layer_kernels(dtype: torch.dtype) -> bool:
    """Return whether runtimes can convolve, pool and resize this dtype. Other dtypes take the general form."""
    return dtype == torch.float32 or is_half(dtype)


def per_axis(values: Sizes, count: int) -> list[Dim]:
    """Return a setting for each of `count` spatial axes. torch lets one number stand for them all."""
    return list(values) * count if len(values) == 1 else list(values)


def all_static(*groups: Sizes) -> bool:
    return all(isinstance(size, int) for group in groups for size in group)


def aligned(b: Builder, table: Value, x: Value, axis: int) -> Value:
    """Reshape a table to broadcast against `x` once the table's axes have replaced `axis`."""
    return b.reshape(table, table.shape + (1,) * (x.rank - 1 - axis))


def without_axis(b: Builder, x: Value, axis: int) -> Value:
    return b.reshape(x, with_axis_replaced(x.shape, axis))


@dataclass(frozen=True, slots=True)
class Windows:
    """Windows that each hold the positions from their `start` up to their `stop`, `step` apart, at most `width`."""

    start: Value
    stop: Value
    width: Dim
    step: Dim = 1

    def positions(self, b: Builder) -> Value:
        """Return the positions as `[width, windows]`, going on past the stop of a short window."""
        positions: Value = b.add(self.start, b.mul(b.iota(self.width, 0, 2), self.step))
        return positions

    def read(self, b: Builder, x: Value, axis: int, fill: Number) -> Value:
        """Return `x` with one axis replaced by `[width, windows]`. Short windows are completed with `fill`."""
        positions = self.positions(b)
        inside = b.less(positions, self.stop)
        taps = b.gather(x, b.where(inside, positions, 0), axis=axis)
        filled: Value = b.where(aligned(b, inside, x, axis), taps, fill)
        return filled
