"""A float's exponent and neighbours, found by exact arithmetic because ONNX cannot read its bits."""

import math

import torch

from tracemark.ir.formulas.signs import is_finite, sign, trunc
from tracemark.ir.formulas.terms import Term, where


def ldexp(x: Term, exponent: Term) -> Term:
    """Return `x * 2 ** exponent` for whole exponents, in three steps since the factor alone can overflow."""
    limit = 3 * (math.frexp(torch.finfo(x.dtype).max)[1] - 3)
    exponent = exponent.clip(lower=float(-limit), upper=float(limit))
    third = trunc(exponent / 3)
    factor = 2**third
    return x * factor * factor * 2 ** (exponent - third * 2)


def frexp(x: Term) -> tuple[Term, Term]:
    """Return the mantissa, and the exponent as a float."""
    ordinary = where(is_finite(x) & (abs(x) > 0), abs(x), 0.5)
    estimate = (ordinary.log() / math.log(2)).round()
    exponent = estimate + (ldexp(ordinary, -estimate) >= 1).to(x.dtype)
    return ldexp(x, -exponent), exponent


def nextafter(x: Term, goal: Term, dtype: torch.dtype) -> Term:
    """Return the neighbour of `x` towards `goal` in `dtype`, which may be narrower than the terms."""
    limits = torch.finfo(dtype)
    smallest = limits.smallest_normal * limits.eps
    direction = (goal > x).to(x.dtype) - (goal < x).to(x.dtype)
    mantissa, exponent = frexp(x)
    # Just below a power of two, floats are twice as dense.
    exponent = exponent - (mantissa * direction).equal(-0.5).to(x.dtype)
    spacing = where(x.equal(0), smallest, ldexp(x.constant(limits.eps), exponent - 1).maximum(smallest))
    moved = where(is_finite(x), x + direction * spacing, sign(x) * limits.max)
    return where(x.is_nan() | goal.is_nan(), math.nan, where(abs(direction) > 0, moved, goal))
