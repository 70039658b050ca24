"""Numbers that are known only when the model runs: dynamic sizes, and numbers that are read from tensors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar
from tracemark.converter.fx.torch_private import check

Size: TypeAlias = Any
"""An int, or torch's symbolic stand-in for one."""


def holds(value: Any, kinds: type | tuple[type, ...]) -> bool:
    """Return whether the value, or anything in its lists, tuples and slices, is of one of those kinds."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return any(holds(one, kinds) for one in value) if isinstance(value, list | tuple) else isinstance(value, kinds)


def is_dynamic(*numbers: Any) -> bool:
    """Return whether any of these numbers, or lists of numbers, is symbolic or is given as a tensor."""
    return holds(numbers, (*SYMBOLIC, Tensor))


def read(number: Any) -> Any:
    """Return the number that a tensor of one element holds. Anything else is returned as it is."""
    return number.item() if isinstance(number, Tensor) else number


def per_axis(setting: Any, count: int) -> list[Any]:
    """Return a number for each of `count` axes. torch lets one number stand for them all."""
    numbers = list(map(read, setting)) if isinstance(setting, Sequence) else [read(setting)]
    return numbers * count if len(numbers) == 1 else numbers


def opaque(size: Size) -> Size:
    """Return a size of at least 1 as a new symbol, about which torch can assume nothing from the example.

    Otherwise each operator on a tensor of that size would hold it to be 1, or more than 1, as it is in the example.
    """
    if not isinstance(size, torch.SymInt):
        return size
    symbol = read(as_scalar(size, torch.int64))
    check(symbol >= 1)
    return symbol


def take(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Return the elements at those positions along an axis, which the axes of `positions` replace."""
    index: Any = *[slice(None)] * (axis % x.ndim), positions
    return x[index]


def aligned(table: Tensor, x: Tensor, axis: int) -> Tensor:
    """Give a table the trailing axes with which it broadcasts against what `take` gives for that axis of `x`."""
    return table[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
