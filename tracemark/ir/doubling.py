"""Algorithms whose number of steps is the logarithm of a length."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from tracemark.ir.builder import Builder
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value

_Builder = TypeVar("_Builder", bound=Builder)


def for_each_power_of_two(
    b: _Builder, below: Dim, carried: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """Repeat `carried = step(builder, power, *carried)` for 1, 2, 4 and so on. Only a dynamic limit needs a loop."""
    if isinstance(below, int):
        for exponent in range(max(below - 1, 0).bit_length()):
            carried = step(b, b.tensor(1 << exponent, torch.int64), *carried)
        return carried

    def body(inner: _Builder, power: Value, *values: Value) -> list[Value]:
        doubled = inner.add(power, power)
        return [inner.less(doubled, below), doubled, *step(inner, power, *values)]

    state = [b.tensor(1, torch.int64), *carried]
    region = b.region([one.type for one in state], body)
    return b.build("while_loop", b.less(state[0], below), *state, regions=[region]).results[1:]


def combining(kind: str) -> Callable[[Builder, Value, Value], Value]:
    """Return an elementwise op as a `combine` function for `prefix_scan`."""
    return lambda b, earlier, later: b.build(kind, earlier, later).result


def prefix_scan(b: _Builder, x: Value, axis: int, combine: Callable[[_Builder, Value, Value], Value]) -> Value:
    """Combine each element with all before it, by an associative `combine(builder, earlier, later)`."""
    length = x.shape[axis]

    def extend_reach(inner: _Builder, reach: Value, partial: Value) -> list[Value]:
        # Where this is negative it counts from the end, and what it picks there is discarded.
        sources = inner.sub(inner.iota(length), reach)
        combined = combine(inner, inner.gather(partial, sources, axis=axis), partial)
        return [inner.where(inner.less(inner.iota(length, axis, x.rank), reach), partial, combined)]

    return for_each_power_of_two(b, length, [x], extend_reach)[0]
