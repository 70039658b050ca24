"""The error function, the normal distribution's integral, and their inverses."""

import math

import torch
from torch import Tensor

from tracemark.ir.formulas.arithmetic import copysign
from tracemark.ir.formulas.elementary import log1p
from tracemark.ir.formulas.series import fitted
from tracemark.ir.formulas.terms import Term, where

_KNEE = 3
"""`_KNEE / (x + _KNEE)` maps the positive numbers onto an interval on which erfcx is nearly straight."""
_UNDERFLOW = 28
"""From here on `exp(-x * x)` is 0 in every dtype."""
_TAIL_DEPTH = 6.0


@fitted(0, 1)
def _erfcx_over_nearness(nearness: Tensor) -> Tensor:
    return torch.special.erfcx(_KNEE / nearness - _KNEE) / nearness  # type: ignore[no-any-return]


def _erfcx_of_magnitude(x: Term) -> Term:
    nearness = _KNEE / (abs(x) + _KNEE)
    return _erfcx_over_nearness(nearness) * nearness


def _gaussian(x: Term) -> Term:
    """Return `exp(-x * x)`. The exponential would magnify the square's rounding, so most of the square is exact."""
    magnitude = abs(x).minimum(_UNDERFLOW)
    coarse = (magnitude * 16).floor() / 16
    return (-coarse * coarse).exp() * ((coarse - magnitude) * (coarse + magnitude)).exp()


def erfcx(x: Term) -> Term:
    mirrored = _erfcx_of_magnitude(x)
    return where(x < 0, 2 / _gaussian(x) - mirrored, mirrored)


def erfc(x: Term) -> Term:
    tail = _gaussian(x) * _erfcx_of_magnitude(x)
    return where(x < 0, 2 - tail, where(x.equal(0), 1, tail))


@fitted(0, 1)
def _erf_over_x(square: Tensor) -> Tensor:
    return square.sqrt().erf() / square.sqrt()


def erf(x: Term) -> Term:
    return where(abs(x) > 1, copysign(1 - _gaussian(x) * _erfcx_of_magnitude(x), x), x * _erf_over_x(x * x))


def log_ndtr(x: Term) -> Term:
    scaled = x * math.sqrt(0.5)
    half_erfcx = _erfcx_of_magnitude(scaled) * 0.5
    return where(x < 0, half_erfcx.log() - scaled * scaled, log1p(-half_erfcx * _gaussian(scaled)))


@fitted(0, _TAIL_DEPTH)
def _central_inverse(depth: Tensor) -> Tensor:
    x = (-torch.expm1(-depth)).sqrt()
    return x.erfinv() / x


@fitted(math.log(_TAIL_DEPTH), math.log(700))
def _tail_inverse(log_depth: Tensor) -> Tensor:
    depth = log_depth.exp()
    x = (-torch.expm1(-depth)).sqrt()
    return -torch.special.ndtri((-depth).exp() / (2 + 2 * x)) / (x * (2 * depth).sqrt())  # type: ignore[no-any-return]


def _inverse(x: Term, one_minus_square: Term) -> Term:
    """Return `erfinv(x)`. Its ratio to `x` is smooth in `-log(1 - x * x)`, which callers know better than `x`."""
    depth = -one_minus_square.log()
    tail = where(depth.equal(math.inf), math.inf, _tail_inverse(depth.log()) * depth.sqrt())
    return x * where(depth > _TAIL_DEPTH, tail, _central_inverse(depth))


def erfinv(x: Term) -> Term:
    return _inverse(x, (1 - x) * (1 + x))


def ndtri(chance: Term) -> Term:
    return _inverse(chance * 2 - 1, chance * 4 * (1 - chance)) * math.sqrt(2)
