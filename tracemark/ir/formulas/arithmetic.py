"""Signs, rounding and division, operations on integers, and the parts of a float."""

import math

import torch

from tracemark.ir.formulas.terms import Term, iterate, where

_FLOAT16_OVERFLOW = 65520
"""The least number that float16 rounds to infinity. An engine that computes in float32 may not have rounded it yet."""

# Signs, whole parts and the classes of floats.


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
    return is_positive_inf(abs(x)) if x.dtype.is_floating_point else _everywhere(x, False)


def is_positive_inf(x: Term) -> Term:
    if x.dtype == torch.float16:
        return x.widened() >= _FLOAT16_OVERFLOW
    return x.equal(math.inf) if x.dtype.is_floating_point else _everywhere(x, False)


def is_negative_inf(x: Term) -> Term:
    if x.dtype == torch.float16:
        return x.widened() <= -_FLOAT16_OVERFLOW
    return x.equal(-math.inf) if x.dtype.is_floating_point else _everywhere(x, False)


def is_finite(x: Term) -> Term:
    if x.dtype == torch.float16:
        return abs(x.widened()) < _FLOAT16_OVERFLOW
    return abs(x) < math.inf if x.dtype.is_floating_point else _everywhere(x, True)


def _everywhere(x: Term, truth: bool) -> Term:
    return Term(x.b, x.b.full(x.value.shape, truth, torch.bool))


# Rounded quotients and their remainders.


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


# Powers, shifts and divisors of integers, exact over the whole range and wrapping as eager does.


def fixed_power(base: Term, exponent: int) -> Term:
    """Raise to a known exponent of at least 1, by repeated squaring."""
    if exponent == 1:
        return base
    even_part = fixed_power(base * base, exponent // 2)
    return even_part * base if exponent % 2 else even_part


def power(base: Term, exponent: Term) -> Term:
    """Raise to a tensor of exponents. A negative power is rounded towards zero, and is 0 for a base of 0."""

    def consume_bit(product: Term, square: Term, bits: Term) -> tuple[Term, ...]:
        return where(bits.bitwise_and(1) > 0, product * square, product), square * square, bits / 2

    is_inverse = exponent < 0
    start = (~is_inverse | abs(base).equal(1)).to(base.dtype)
    bits = where(is_inverse, exponent.bitwise_and(1), exponent)
    return iterate(consume_bit, lambda product, square, bits: bits > 0, start, base, bits)[0]


def _power_of_two(exponent: Term, bits: int) -> tuple[Term, Term]:
    """Return whether `0 <= exponent < bits`, and `2 ** exponent` where it is."""
    is_in_range = (exponent >= 0) & (exponent < bits)
    powers = Term(exponent.b, exponent.b.constant((1 << torch.arange(bits, device="cpu")).to(exponent.dtype)))
    return is_in_range, powers.gather(where(is_in_range, exponent, 0).to(torch.int64), axis=0)


def shift_left(x: Term, distance: Term) -> Term:
    is_in_range, factor = _power_of_two(distance, torch.iinfo(x.dtype).bits)
    return x * where(is_in_range, factor, 0)


def shift_right(x: Term, distance: Term) -> Term:
    is_in_range, divisor = _power_of_two(distance, torch.iinfo(x.dtype).max.bit_length())
    return where(is_in_range, floor_divide(x, divisor), 0 - (x < 0).to(x.dtype))


def gcd(x: Term, y: Term) -> Term:
    def euclid(larger: Term, smaller: Term) -> tuple[Term, Term]:
        is_done = smaller.equal(0)
        return where(is_done, larger, smaller), fmod(larger, where(is_done, 1, smaller))

    return iterate(euclid, lambda larger, smaller: ~smaller.equal(0), abs(y), abs(x))[0]


def lcm(x: Term, y: Term) -> Term:
    divisor = gcd(x, y)
    # Eager multiplies small integers as int32, and wraps only after taking the magnitude.
    wide = torch.promote_types(x.dtype, torch.int32)
    return abs(trunc_divide(x, where(divisor.equal(0), 1, divisor)).to(wide) * y.to(wide)).to(x.dtype)


# A float's exponent and neighbours, found by exact arithmetic because ONNX cannot read its bits.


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
