"""Rounded quotients and their remainders."""

import torch

from tracemark.ir.formulas.signs import sign
from tracemark.ir.formulas.terms import Term, where


def _without_minus_one(divisor: Term) -> tuple[Term, Term]:
    """Split a divisor into one that is never -1 and a factor. Dividing the lowest integer by -1 kills the process."""
    if divisor.dtype not in (torch.int32, torch.int64):
        return divisor, divisor.constant(1)
    factor = where(divisor.equal(-1), -1, divisor.constant(1))
    return divisor * factor, factor


def _opposes(rest: Term, divisor: Term) -> Term:
    """Return whether rounding towards zero rounded up."""
    return rest * sign(divisor) < 0


def trunc_divide(x: Term, y: Term) -> Term:
    """Divide integers, rounding towards zero."""
    divisor, factor = _without_minus_one(y)
    return x / divisor * factor


def floor_divide(x: Term, y: Term) -> Term:
    if not x.dtype.is_floating_point:
        quotient = trunc_divide(x, y)
        return quotient - _opposes(x - quotient * y, y).to(x.dtype)
    # 1 / 0.1 rounds to 10 though 0.1 goes into 1 only 9 times, so the exact remainder is taken off first.
    rest = x.fmod(y)
    nearly_whole = (x - rest) / y - _opposes(rest, y).to(x.dtype)
    whole = nearly_whole.floor()
    whole = whole + (nearly_whole - whole > 0.5).to(x.dtype)
    return where(y.equal(0), x / y, where(abs(whole) > 0, whole, whole * (x / y)))


def fmod(x: Term, y: Term) -> Term:
    """Return the remainder that has the sign of `x`."""
    return x.fmod(y) if x.dtype.is_floating_point else x - trunc_divide(x, y) * y


def remainder(x: Term, y: Term) -> Term:
    """Return the remainder that has the sign of `y`."""
    if not x.dtype.is_floating_point:
        return x.remainder(_without_minus_one(y)[0])
    rest = x.fmod(y)
    return where(_opposes(rest, y), rest + y, rest)
