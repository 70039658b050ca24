"""The gamma function and its relatives, the incomplete ones included."""

import math
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor

from tracemark.ir.formulas.error_function import erfc
from tracemark.ir.formulas.series import fitted, polynomial
from tracemark.ir.formulas.terms import Term, iterate, where

# The logarithm of the gamma function, its derivatives, and the Hurwitz zeta function.

_LARGE = 10
"""From here on, the asymptotic series below reach float64's precision."""
_EVEN_ORDERS = range(2, 18, 2)


@cache
def _bernoulli(order: int) -> Fraction:
    earlier = sum((math.comb(order + 1, index) * _bernoulli(index) for index in range(order)), Fraction())
    return -earlier / (order + 1) if order else Fraction(1)


@fitted(0, math.log(_LARGE))
def _lgamma_without_roots(log_x: Tensor) -> Tensor:
    x = log_x.exp()
    return x.lgamma() / ((x - 1) * (x - 2))


def _positive_lgamma(x: Term) -> Term:
    is_small, log_x = x < 1, x.log()
    # Below 1, gamma(x) is gamma(x + 1) / x.
    roots = (x - 1) * where(is_small, x, x - 2)
    near = roots * _lgamma_without_roots(where(is_small, x + 1, x).log()) - log_x.minimum(0)
    stirling = polynomial(1 / (x * x), [float(_bernoulli(order) / (order * (order - 1))) for order in _EVEN_ORDERS])
    return where(x < _LARGE, near, (x - 0.5) * (log_x - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling / x)


def _angle_from_pole(x: Term) -> Term:
    """Return `pi * x` less whole half turns, which are taken off while that is still exact."""
    return (x - x.round()) * math.pi


def lgamma(x: Term) -> Term:
    direct = _positive_lgamma(abs(x))
    reflected = math.log(math.pi) - abs(_angle_from_pole(x).sin()).log() - abs(x).log() - direct
    return where(x < 0, where(x.equal(x.floor()), math.inf, reflected), direct)


@fitted(0, math.log(_LARGE + 1))
def _digamma_of_exp(log_x: Tensor) -> Tensor:
    return log_x.exp().digamma()


def digamma(x: Term) -> Term:
    y = where(x < 0, 1 - x, x)
    inverse_square = 1 / (y * y)
    series = polynomial(inverse_square, [float(_bernoulli(order) / order) for order in _EVEN_ORDERS])
    direct = where(y < _LARGE, _digamma_of_exp((y + 1).log()) - 1 / y, y.log() - 0.5 / y - series * inverse_square)
    angle = _angle_from_pole(x)
    return where(x < 0, where(angle.equal(0), math.nan, direct - math.pi * angle.cos() / angle.sin()), direct)


def _zeta_tail(power: Term, start: Term) -> Term:
    """Sum the zeta series from a large start, by the Euler-Maclaurin formula."""
    first = start**-power
    total, derivative = start / (power - 1) + 0.5, power / start
    for order in _EVEN_ORDERS:
        total = total + derivative * float(_bernoulli(order) / math.factorial(order))
        derivative = derivative * ((power + (order - 1)) / start) * ((power + order) / start)
    return where(first.equal(0) & (start < math.inf), start ** (1 - power) / (power - 1), first * total)


def zeta(power: Term, start: Term) -> Term:
    """Return the sum of `(start + k) ** -power` over all whole `k` from 0."""

    def add_term(total: Term, power: Term, base: Term, remaining: Term) -> tuple[Term, ...]:
        return total + base**-power, power, base + 1, remaining - 1

    dtype = power.dtype
    power, start = power.to(torch.float64), start.to(torch.float64)
    is_pole = (start <= 0) & start.equal(start.floor())
    count = where(is_pole, 0, (-start).maximum(0) + _LARGE)
    head, _, base, _ = iterate(add_term, lambda *state: state[-1] > 0, power.constant(0), power, start, count)
    total = where(is_pole, math.inf, head + _zeta_tail(power, base))
    return where(power.equal(1), math.inf, where(power < 1, math.nan, total)).to(dtype)


def polygamma(order: int, x: Term) -> Term:
    if order == 0:
        return digamma(x)
    if order == 1:
        # Eager reflects without reducing the angle, and so is large but finite at the negative poles.
        is_reflected, sine = x < 0.5, (x * math.pi).sin()
        direct = zeta(x.constant(2), where(is_reflected, 1 - x, x))
        return where(is_reflected, math.pi**2 / (sine * sine) - direct, direct)
    factorial = math.prod(map(float, range(1, order + 1)))
    return zeta(x.constant(order + 1), x) * (factorial if order % 2 else -factorial)


# The regularised incomplete gamma functions.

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
