"""Views of a tensor's bits as another dtype, done with arithmetic because ONNX has no bit cast before opset 26."""

import math

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.ir import Value
from tracemark.ir.formulas.arithmetic import frexp, is_finite, ldexp, signbit
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import dtype_name, is_integer

_IEEE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _is_plain_number(dtype: torch.dtype) -> bool:
    return is_integer(dtype) or dtype in _IEEE_FLOATS


def _split_off(b: LoweringBuilder, bits: Value, count: int) -> tuple[Value, Value]:
    """Return the `count` lowest bits, and the others shifted down with their sign."""
    low = b.remainder(bits, 1 << count)
    return low, b.div(b.sub(bits, low), 1 << count)


def _regroup(b: LoweringBuilder, bits: Value, width: int, new_width: int) -> Value:
    """Turn little-endian words of one width into words of another, along the last axis."""
    if width == new_width:
        return bits
    *leading, length = bits.shape
    if width > new_width:
        words = []
        for _ in range(width // new_width - 1):
            word, bits = _split_off(b, bits, new_width)
            words.append(word)
        stacked = b.concat([b.unsqueeze(word, -1) for word in (*words, bits)], -1)
        return b.reshape(stacked, (*leading, length * (width // new_width)))
    parts = new_width // width
    groups = b.reshape(bits, (*leading, length // parts, parts))
    # The highest word gives the sign, so that no sum overflows.
    half = 1 << (width - 1)
    joined: Value = b.sub(b.remainder(b.add(b.select(groups, -1, parts - 1), half), 1 << width), half)
    for index in reversed(range(parts - 1)):
        joined = b.add(b.mul(joined, 1 << width), b.remainder(b.select(groups, -1, index), 1 << width))
    return joined


def _field_widths(dtype: torch.dtype) -> tuple[int, int]:
    """Return how many bits of a float hold its exponent, and how many its fraction."""
    limits = torch.finfo(dtype)
    fraction_width = -int(math.log2(limits.eps))
    return limits.bits - 1 - fraction_width, fraction_width


def _encode_float(b: LoweringBuilder, x: Value) -> Value:
    """Return the bits of each float as a signed int64. Arithmetic cannot tell NaNs apart, so all read as `nan` does."""
    exponent_width, fraction_width = _field_widths(x.dtype)
    infinity = ((1 << exponent_width) - 1) << fraction_width
    smallest_normal = torch.finfo(x.dtype).smallest_normal
    number = Term(b, x).to(torch.float64)
    magnitude = where(is_finite(number), abs(number), 0)
    exponent = frexp(magnitude.maximum(smallest_normal))[1] - 1
    # An engine that holds a 16-bit float in 32 bits may not have rounded it yet, or let it overflow.
    significand = ldexp(magnitude, fraction_width - exponent).round().to(torch.int64)
    # A normal number's leading 1 lands in the exponent's field, which is therefore counted from that of subnormals.
    finite = (exponent - math.log2(smallest_normal)).to(torch.int64) * (1 << fraction_width) + significand
    unsigned = where(is_finite(number) & (finite < infinity), finite, infinity)
    signed = unsigned + signbit(number).to(torch.int64) * -(1 << (exponent_width + fraction_width))
    return where(number.is_nan(), infinity | 1 << (fraction_width - 1), signed).value


def _decode_float(b: LoweringBuilder, bits: Value, dtype: torch.dtype) -> Value:
    """Return the value of each bit pattern of `dtype` in float64, which holds every value of the narrower formats."""
    exponent_width, fraction_width = _field_widths(dtype)
    fraction, rest = _split_off(b, bits, fraction_width)
    exponent, sign = _split_off(b, rest, exponent_width)
    significand = b.where(b.equal(exponent, 0), fraction, b.add(fraction, 1 << fraction_width))
    scale = b.sub(b.maximum(exponent, 1), (1 << (exponent_width - 1)) - 1 + fraction_width)
    finite = b.mul(b.cast(significand, torch.float64), b.pow(2.0, b.cast(scale, torch.float64)))
    special = b.where(b.equal(fraction, 0), math.inf, b.tensor(math.nan, torch.float64))
    magnitude = b.where(b.equal(exponent, (1 << exponent_width) - 1), special, finite)
    return b.build("mul", magnitude, b.where(b.equal(sign, 0), 1.0, b.tensor(-1.0, torch.float64))).result


@lowers("aten.view.dtype", "aten.view_copy.dtype", "prims.view_of_dtype")
def reinterpret(b: LoweringBuilder, x: Value, dtype: torch.dtype) -> Value:
    if dtype == x.dtype:
        return x
    # A bool can be read but not made, since arithmetic cannot put anything but 0 and 1 in it.
    if not (_is_plain_number(x.dtype) or x.dtype == torch.bool) or not _is_plain_number(dtype):
        raise Unsupported(f"the bits of {dtype_name(x.dtype)} cannot be read as {dtype_name(dtype)}")
    words = _encode_float(b, x) if x.dtype.is_floating_point else x
    if is_integer(dtype) and dtype.itemsize == x.dtype.itemsize:
        return b.cast(words, dtype)
    bits = _regroup(b, b.cast(words, torch.int64), 8 * x.dtype.itemsize, 8 * dtype.itemsize)
    return b.cast(bits if is_integer(dtype) else _decode_float(b, bits, dtype), dtype)
