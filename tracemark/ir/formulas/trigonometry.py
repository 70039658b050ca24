"""Circular and hyperbolic functions in float64, from the few that runtimes have in that dtype."""

import math

from torch import Tensor

from tracemark.ir.formulas.arithmetic import copysign
from tracemark.ir.formulas.elementary import log1p
from tracemark.ir.formulas.series import fitted
from tracemark.ir.formulas.terms import Term, where

_DWARFS_ONE = 2.0**27
"""Adding 1 to the square of a number this large changes nothing."""

_QUARTER_TURN_HEAD = math.ldexp(math.floor(math.ldexp(math.pi / 2, 26)), -26)
QUARTER_TURN_PARTS = (_QUARTER_TURN_HEAD, math.pi / 2 - _QUARTER_TURN_HEAD, math.cos(math.pi / 2))
"""They add up to pi / 2 in twice float64's precision, and the first two have exact multiples."""
MOST_EXACT_QUARTERS = 2.0**26


def tan(x: Term) -> Term:
    """Return the tangent, reducing the angle first: a runtime's cosine may be too rough to divide by near its roots."""
    quarters = (x * (2 / math.pi)).round()
    quarters = where(abs(quarters) < MOST_EXACT_QUARTERS, quarters, 0)
    rest = x
    for part in QUARTER_TURN_PARTS:
        rest = rest - quarters * part
    return where(quarters.fmod(2).equal(0), rest.sin() / rest.cos(), -rest.cos() / rest.sin())


@fitted(0, 1)
def _atan_over_x(square: Tensor) -> Tensor:
    return square.sqrt().atan() / square.sqrt()


def atan(x: Term) -> Term:
    slope = abs(x).minimum(abs(x).reciprocal())
    angle = slope * _atan_over_x(slope * slope)
    return copysign(where(abs(x) > 1, math.pi / 2 - angle, angle), x)


def asin(x: Term) -> Term:
    return atan(x / ((1 - x) * (1 + x)).sqrt())


def acos(x: Term) -> Term:
    return atan(((1 - x) / (1 + x)).sqrt()) * 2


def cosh(x: Term) -> Term:
    """Return the hyperbolic cosine from `exp(x / 2)`, since `exp(x)` overflows before half of it does."""
    root = (abs(x) * 0.5).exp()
    return root * 0.5 * root + 0.5 / root / root


def sinh(x: Term) -> Term:
    return x.tanh() * cosh(x)


def asinh(x: Term) -> Term:
    size, square = abs(x), x * x
    moderate = log1p(size + square / ((square + 1).sqrt() + 1))
    return copysign(where(size > _DWARFS_ONE, size.log() + math.log(2), moderate), x)


def acosh(x: Term) -> Term:
    return where(x > _DWARFS_ONE, x.log() + math.log(2), log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt()))


def atanh(x: Term) -> Term:
    return (log1p(x) - log1p(-x)) * 0.5
