"""Bessel functions, and the Airy function that is made of them."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from tracemark.ir.formulas.arithmetic import is_inf, sign
from tracemark.ir.formulas.series import fitted, polynomial
from tracemark.ir.formulas.terms import Term, where

# Bessel functions of orders 0 and 1: a fitted series near zero, and a known envelope times another far away.

_Function = Callable[[Tensor], Tensor]
_Formula = Callable[[Term], Term]

_J: tuple[_Function, ...] = (torch.special.bessel_j0, torch.special.bessel_j1)
_Y: tuple[_Function, ...] = (torch.special.bessel_y0, torch.special.bessel_y1)
_I: tuple[_Function, ...] = (torch.special.i0, torch.special.i1)
_K: tuple[_Function, ...] = (torch.special.modified_bessel_k0, torch.special.modified_bessel_k1)
_SCALED_I: tuple[_Function, ...] = (torch.special.i0e, torch.special.i1e)
_SCALED_K: tuple[_Function, ...] = (torch.special.scaled_modified_bessel_k0, torch.special.scaled_modified_bessel_k1)

_FAR_WAVE, _FAR_I, _FAR_K = 5, 8, 2
"""Where each kind changes from one form to the other."""


def _even(function: _Function, limit: float) -> _Formula:
    series = fitted(0, limit**2)(lambda square: function(square.sqrt()))
    return lambda x: series(x * x)


def _decaying(function: _Function, limit: float) -> _Formula:
    """Fit a function that falls like `1 / sqrt(x)` beyond the limit."""
    series = fitted(0, 1 / limit)(lambda inverse: function(1 / inverse) / inverse.sqrt())
    return lambda x: series(x.reciprocal()) / x.sqrt()


@cache
def _regular(function: _Function, order: int, limit: float) -> _Formula:
    series = _even(lambda x: function(x) / x**order, limit)
    return lambda x: series(x) * x if order else series(x)


@cache
def _singular(function: _Function, partner: _Function, weight: float, order: int, limit: float) -> _Formula:
    """Fit Y or K near zero, as a multiple of `log(x)` times J or I, plus an even function over `x ** order`."""
    regular = _regular(partner, order, limit)
    series = _even(lambda x: (function(x) - weight * x.log() * partner(x)) * x**order, limit)

    def near_zero(x: Term) -> Term:
        return x.log() * regular(x) * weight + (series(x) / x if order else series(x))

    return near_zero


def _lag(order: int) -> float:
    return (2 * order + 1) * math.pi / 4


@cache
def _envelopes(order: int) -> tuple[_Formula, _Formula]:
    """Fit P and Q, which do not oscillate, such that `J + iY` is `(P + iQ) * exp(i * (x - lag))`."""

    def envelope(x: Tensor) -> Tensor:
        return torch.complex(_J[order](x), _Y[order](x)) * torch.exp(-1j * (x - _lag(order)))

    return _decaying(lambda x: envelope(x).real, _FAR_WAVE), _decaying(lambda x: envelope(x).imag, _FAR_WAVE)


def first_kind(order: int, x: Term) -> Term:
    p, q = (envelope(abs(x)) for envelope in _envelopes(order))
    phase = abs(x) - _lag(order)
    far = p * phase.cos() - q * phase.sin()
    return where(abs(x) > _FAR_WAVE, far * sign(x) if order else far, _regular(_J[order], order, _FAR_WAVE)(x))


def second_kind(order: int, x: Term) -> Term:
    p, q = (envelope(x) for envelope in _envelopes(order))
    phase = x - _lag(order)
    near = _singular(_Y[order], _J[order], 2 / math.pi, order, _FAR_WAVE)(x)
    return where(x > _FAR_WAVE, p * phase.sin() + q * phase.cos(), where(x.equal(0), -math.inf, near))


@cache
def _scaled_i_pieces(order: int) -> tuple[_Formula, _Formula]:
    return fitted(0, _FAR_I)(lambda x: _SCALED_I[order](x) / x**order), _decaying(_SCALED_I[order], _FAR_I)


def scaled_modified_first_kind(order: int, x: Term) -> Term:
    near, far = (piece(abs(x)) for piece in _scaled_i_pieces(order))
    return where(abs(x) > _FAR_I, far * sign(x), near * x) if order else where(abs(x) > _FAR_I, far, near)


def modified_first_kind(order: int, x: Term) -> Term:
    return abs(x).exp() * scaled_modified_first_kind(order, x)


@cache
def _far_scaled_k(order: int) -> _Formula:
    return _decaying(_SCALED_K[order], _FAR_K)


def _near_k(order: int, x: Term) -> Term:
    return where(x.equal(0), math.inf, _singular(_K[order], _I[order], 1 if order else -1, order, _FAR_K)(x))


def scaled_modified_second_kind(order: int, x: Term) -> Term:
    return where(x > _FAR_K, _far_scaled_k(order)(x), _near_k(order, x) * x.exp())


def modified_second_kind(order: int, x: Term) -> Term:
    return where(x > _FAR_K, _far_scaled_k(order)(x) * (-x).exp(), _near_k(order, x))


def spherical_j0(x: Term) -> Term:
    return where(is_inf(x), 0, where(x.equal(0), 1, x.sin() / x))


# The Airy function of the first kind.

_FAR = 9
_SEAM = -2.09
"""Eager changes method here, with a small jump that one fit would spread over its whole interval."""
_ASYMPTOTIC = [math.prod(range(2 * k + 1, 6 * k, 2)) / (216**k * math.factorial(k)) for k in range(20)]


_near_wave = fitted(-_FAR, _SEAM)(torch.special.airy_ai)
_last_crest = fitted(_SEAM, 0)(torch.special.airy_ai)
_near_log_decay = fitted(0, _FAR)(lambda x: torch.special.airy_ai(x).log())


def airy_ai(x: Term) -> Term:
    root = abs(x).sqrt()
    # Far below zero the rounding of the phase decides the result, so it takes the same steps as eager's.
    phase, envelope = abs(x) * 2 * root / 3, 1 / (root * math.pi).sqrt()
    # The series in 1 / phase alternates by term where the function decays, and by pair of terms where it oscillates.
    step = where(x < 0, -1, x.constant(1)) / (phase * phase)
    even, odd = polynomial(step, _ASYMPTOTIC[::2]), polynomial(step, _ASYMPTOTIC[1::2]) / phase
    angle = phase + math.pi / 4
    far = envelope * where(x < 0, even * angle.sin() - odd * angle.cos(), (even - odd) * (-phase).exp() * 0.5)
    near = where(x < _SEAM, _near_wave(x), where(x < 0, _last_crest(x), _near_log_decay(x).exp()))
    return where(x.equal(math.inf), math.nan, where(abs(x) > _FAR, far, near))
