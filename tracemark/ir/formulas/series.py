"""Polynomials: given ones, and ones fitted to eager's own float64 functions when they are first needed."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tracemark.ir.formulas.terms import Term

_NODES = 64


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Evaluate a polynomial whose constant coefficient comes first."""
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def fitted(lower: float, upper: float) -> Callable[[Callable[[Tensor], Tensor]], Callable[[Term], Term]]:
    """Turn a smooth function of float64 tensors into a formula for that interval, as precise as its argument's dtype.

    The function is never called at the ends of the interval, so it may have a limit there rather than a value.
    """
    middle, radius = (upper + lower) / 2, (upper - lower) / 2

    def fit(function: Callable[[Tensor], Tensor]) -> Callable[[Term], Term]:
        @cache
        def coefficients(dtype: torch.dtype) -> list[float]:
            return _significant(_chebyshev_coefficients(lambda unit: function(middle + radius * unit)), dtype)

        return lambda x: _chebyshev_sum((x - middle) / radius, coefficients(x.dtype))

    return fit


def _chebyshev_coefficients(function: Callable[[Tensor], Tensor]) -> list[float]:
    def cosine(degree: int, node: int) -> float:
        # Whole turns are dropped in integers, as their rounding error would drown the small coefficients.
        return math.cos(math.pi * (degree * (2 * node + 1) % (4 * _NODES)) / (2 * _NODES))

    nodes = torch.tensor([cosine(1, node) for node in range(_NODES)], dtype=torch.float64, device="cpu")
    samples = function(nodes).tolist()
    mean = math.fsum(samples) / _NODES
    return [mean] + [
        2 / _NODES * math.fsum((sample - mean) * cosine(degree, node) for node, sample in enumerate(samples))
        for degree in range(1, _NODES)
    ]


def _significant(coefficients: list[float], dtype: torch.dtype) -> list[float]:
    """Keep the coefficients up to the first two in a row that rounding would hide. One may be small by chance."""
    noise = max(map(abs, coefficients)) * max(torch.finfo(dtype).eps / 8, torch.finfo(torch.float64).eps)
    negligible = (degree for degree in range(2, _NODES) if max(map(abs, coefficients[degree : degree + 2])) < noise)
    return coefficients[: next(negligible, _NODES)]


def _chebyshev_sum(x: Term, coefficients: Sequence[float]) -> Term:
    """Sum a Chebyshev series by Clenshaw's recurrence."""
    doubled = x * 2
    current, previous = x.constant(coefficients[-1]), x.constant(0)
    for coefficient in reversed(coefficients[1:-1]):
        current, previous = doubled * current - previous + coefficient, current
    return x * current - previous + coefficients[0]
