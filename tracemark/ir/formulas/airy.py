"""The Airy function of the first kind."""

import math

import torch
from torch import Tensor

from tracemark.ir.formulas.series import fitted, polynomial
from tracemark.ir.formulas.terms import Term, where

_FAR = 9
_ASYMPTOTIC = [math.prod(range(2 * k + 1, 6 * k, 2)) / (216**k * math.factorial(k)) for k in range(20)]


@fitted(-_FAR, 0)
def _near_wave(x: Tensor) -> Tensor:
    return torch.special.airy_ai(x)  # type: ignore[no-any-return]


@fitted(0, _FAR)
def _near_log_decay(x: Tensor) -> Tensor:
    return torch.log(torch.special.airy_ai(x))


def airy_ai(x: Term) -> Term:
    root = abs(x).sqrt()
    phase, envelope = abs(x) * root * (2 / 3), 1 / (root * math.pi).sqrt()
    # The series in 1 / phase alternates by term where the function decays, and by pair of terms where it oscillates.
    step = where(x < 0, -1, x.constant(1)) / (phase * phase)
    even, odd = polynomial(step, _ASYMPTOTIC[::2]), polynomial(step, _ASYMPTOTIC[1::2]) / phase
    lagged = phase - math.pi / 4
    far = envelope * where(x < 0, even * lagged.cos() + odd * lagged.sin(), (even - odd) * (-phase).exp() * 0.5)
    near = where(x < 0, _near_wave(x), _near_log_decay(x).exp())
    return where(x.equal(math.inf), math.nan, where(abs(x) > _FAR, far, near))
