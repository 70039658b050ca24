"""The logarithm of the gamma function, its derivatives, and the Hurwitz zeta function."""

import math
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor

from tracemark.ir.formulas.series import fitted, polynomial
from tracemark.ir.formulas.terms import Term, iterate, where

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
