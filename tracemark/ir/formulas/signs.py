"""Signs, whole parts and the classes of floats."""

import math

import torch

from tracemark.ir.formulas.terms import Term, where


def sign(x: Term) -> Term:
    """Return -1, 0 or 1. The sign of NaN is 0."""
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def signbit(x: Term) -> Term:
    """Return whether the sign bit is set. The reciprocal shows that of a zero, and a NaN counts as positive."""
    return x + x.reciprocal() < 0 if x.dtype.is_floating_point else x.to(torch.int64) < 0


def copysign(magnitude: Term, signed: Term) -> Term:
    return abs(magnitude) * where(signbit(signed), -1, magnitude.constant(1))


def heaviside(x: Term, at_zero: Term) -> Term:
    return where(x.equal(0), at_zero, x if x.dtype == torch.bool else (x > 0).to(x.dtype))


def trunc(x: Term) -> Term:
    return where(x > 0, x.floor(), x.ceil()) if x.dtype.is_floating_point else x


def frac(x: Term) -> Term:
    return x - trunc(x)


def is_inf(x: Term) -> Term:
    return abs(x).equal(math.inf) if x.dtype.is_floating_point else _everywhere(x, False)


def is_positive_inf(x: Term) -> Term:
    return x.equal(math.inf) if x.dtype.is_floating_point else _everywhere(x, False)


def is_negative_inf(x: Term) -> Term:
    return x.equal(-math.inf) if x.dtype.is_floating_point else _everywhere(x, False)


def is_finite(x: Term) -> Term:
    return abs(x) < math.inf if x.dtype.is_floating_point else _everywhere(x, True)


def _everywhere(x: Term, truth: bool) -> Term:
    return Term(x.b, x.b.full(x.value.shape, truth, torch.bool))
