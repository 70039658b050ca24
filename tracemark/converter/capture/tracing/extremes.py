"""Versions of Python's `min`, `max` and `math.pow` that need not know which operand they will give."""

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar, is_from_data

_TRACED = (Tensor, *SYMBOLIC)
_NUMBERS = (*_TRACED, int, float)


@contextmanager
def with_symbolic_extremes() -> Iterator[None]:
    """Replace the functions for the whole process, so only one thread at a time may be inside."""
    plain_power = math.pow

    def power(base: Any, exponent: Any) -> Any:
        is_symbolic = isinstance(base, SYMBOLIC) or isinstance(exponent, SYMBOLIC)
        return torch.sym_float(base) ** exponent if is_symbolic else plain_power(base, exponent)

    with (
        mock.patch.object(builtins, "min", _extreme_like(min, partial(_extreme_of_two, operator.lt, torch.sym_min))),
        mock.patch.object(builtins, "max", _extreme_like(max, partial(_extreme_of_two, operator.gt, torch.sym_max))),
        mock.patch.object(math, "pow", power),
    ):
        yield


def _extreme_like(plain: Callable[..., Any], of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def _extreme(*args: Any, **kwargs: Any) -> Any:
        if kwargs or (len(args) == 1 and isinstance(args[0], Tensor)):
            return plain(*args, **kwargs)
        items = list(*args) if len(args) == 1 else args
        for item in items:
            if isinstance(item, _TRACED) and all(isinstance(one, _NUMBERS) for one in items):
                return reduce(of_two, items)
        return plain(items)

    return _extreme


def _extreme_of_two(
    beats: Callable[[Any, Any], Any], of_sizes: Callable[[Any, Any], Any], first: Any, second: Any
) -> Any:
    """Return the second only if it beats the first, as Python does. So a NaN is kept only if it comes first."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return torch.where(beats(second, first), second, first)
    if not isinstance(first, SYMBOLIC) and not isinstance(second, SYMBOLIC):
        return second if beats(second, first) else first
    if any(isinstance(one, torch.SymFloat) and is_from_data(one) for one in (first, second)):
        tensors = (as_scalar(one, torch.float64) for one in (first, second))
        return _extreme_of_two(beats, of_sizes, *tensors).item()
    return of_sizes(first, second)
