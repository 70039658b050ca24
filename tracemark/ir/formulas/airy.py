"""The Airy function of the first kind."""

import math

import torch

from tracemark.ir.formulas.series import fitted, polynomial
from tracemark.ir.formulas.terms import Term, where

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
