"""The regularised incomplete gamma functions."""

import math

import torch

from tracemark.ir.formulas.error_function import erfc
from tracemark.ir.formulas.gamma import lgamma
from tracemark.ir.formulas.terms import Term, iterate, where

_TOLERANCE = 1e-14
_NEARLY_NORMAL = 1e6
"""Above this shape the iterations are slow, and the cube root of a gamma variable is normal to within 1e-8."""


def _series(shape: Term, x: Term) -> Term:
    """Sum `1 + x / (shape + 1) + x * x / ((shape + 1) * (shape + 2)) + ...`."""

    def add_term(total: Term, term: Term, divisor: Term, x: Term) -> tuple[Term, ...]:
        term = term * x / divisor
        return total + term, term, divisor + 1, x

    one = x.constant(1)
    return iterate(add_term, lambda total, term, *_: term > total * _TOLERANCE, one, one, shape + 1, x)[0]


def _continued_fraction(shape: Term, x: Term) -> Term:
    """Evaluate Legendre's fraction for the upper function, from the top by Lentz's method."""

    def deepen(total: Term, upper: Term, lower: Term, depth: Term, shape: Term, x: Term) -> tuple[Term, ...]:
        numerator, denominator = depth * (shape - depth), x - shape + depth * 2 + 1
        upper, lower = denominator + numerator / upper, denominator + numerator / lower
        return total * (upper / lower), upper, lower, depth + 1, shape, x

    first = x - shape + 1
    start = 1 / first, x.constant(math.inf), first, x.constant(1), shape, x
    return iterate(deepen, lambda total, upper, lower, *_: abs(upper / lower - 1) > _TOLERANCE, *start)[0]


def _smaller_side(shape: Term, x: Term) -> tuple[Term, Term]:
    """Return whether the function that can be computed without cancellation is the lower one, and its value."""
    is_lower, is_huge = x < shape + 1, shape > _NEARLY_NORMAL
    is_iterated = (shape >= 0) & ~is_huge & (x >= 0)
    # A NaN ends an iteration at once.
    series = _series(shape, where(is_iterated & is_lower, x, math.nan))
    fraction = _continued_fraction(shape, where(is_iterated & ~is_lower, x, math.nan))
    density = (shape * x.log() - x - lgamma(shape + 1)).exp()
    iterated = where(x.equal(math.inf), 0, density * where(is_lower, series, fraction * shape))
    score = ((x / shape) ** (1 / 3) - 1 + 1 / (shape * 9)) * (shape * 4.5).sqrt()
    normal = erfc(where(is_lower, -score, score)) * 0.5
    side = where(is_huge & (x >= 0), normal, where(is_iterated, iterated, math.nan))
    # Eager answers from one argument at the end of its range, even if the other is NaN.
    is_at_start = (shape.is_nan() & x.equal(0)) | (shape.equal(math.inf) & x.is_nan())
    return is_lower | is_at_start, where(is_at_start | (shape.is_nan() & x.equal(math.inf)), 0, side)


def lower(shape: Term, x: Term) -> Term:
    is_lower, side = _smaller_side(shape.to(torch.float64), x.to(torch.float64))
    return where(is_lower, side, 1 - side).to(x.dtype)


def upper(shape: Term, x: Term) -> Term:
    is_lower, side = _smaller_side(shape.to(torch.float64), x.to(torch.float64))
    return where(is_lower, 1 - side, side).to(x.dtype)
