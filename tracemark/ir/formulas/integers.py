"""Powers, shifts and divisors of integers, exact over the whole range and wrapping as eager does."""

import torch

from tracemark.ir.formulas.division import floor_divide, fmod, trunc_divide
from tracemark.ir.formulas.terms import Term, iterate, where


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
