"""Windows along one axis, read with gathers: the general form of pooling and resampling, for any dtype and size."""

from dataclasses import dataclass

from tracemark.ir.builder import Builder
from tracemark.ir.constants import Number
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value
from tracemark.ir.types import with_axis_replaced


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
