"""Builds bitwise ops from arithmetic, for TensorRT and for ONNX before opset 18, which have none."""

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.matching import uniform_number

RULES = Rules()


@RULES.on("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
def widen(b: Builder, op: Op) -> Value | None:
    """Replace a bitwise op on other integers with one on int32 or int64, between casts that keep the low bits."""
    dtype = op.result.dtype
    if dtype in (torch.int32, torch.int64):
        return None
    wide = torch.int32 if dtype.itemsize < torch.int32.itemsize else torch.int64
    return b.cast(b.build(op.kind, *(b.cast(one, wide) for one in op.operands)).result, dtype)


@RULES.on("bitwise_not")
def complement(b: Builder, op: Op) -> Value:
    """Replace `bitwise_not` of `x` with `-1 - x`."""
    return (-1 - Term(b, op.operands[0])).value


@RULES.on("bitwise_and", "bitwise_or", "bitwise_xor")
def combine_bits(b: Builder, op: Op) -> Value:
    """Replace `bitwise_and`, `bitwise_or` and `bitwise_xor` with arithmetic on the bits that both operands have."""
    x, y = (Term(b, one) for one in op.operands)
    both = _common_bits(x, y)
    if op.kind == "bitwise_and":
        return b.expand(both.value, op.result.shape)
    # Sums of numbers that share no bit cannot overflow.
    return ((x - both) + (y - both if op.kind == "bitwise_xor" else y)).value


def _common_bits(x: Term, y: Term) -> Term:
    b, limits = x.b, torch.iinfo(x.dtype)
    for number, mask in ((x, uniform_number(y.value)), (y, uniform_number(x.value))):
        if isinstance(mask, int) and 0 <= mask < limits.max and (mask + 1).bit_count() == 1:
            return number.remainder(mask + 1)
    powers = Term(b, b.constant(1 << torch.arange(limits.bits - 1, dtype=x.dtype, device="cpu")))

    def bits(number: Term) -> Term:
        """Return the number's bits along a new last axis, without the sign."""
        unsigned = number - where(number < 0, limits.min, number.constant(0))
        return (Term(b, b.unsqueeze(unsigned.value, -1)) / powers).remainder(2)

    terms = bits(x) * bits(y) * powers
    total = Term(b, b.reshape(terms.reduce_sum(axes=(terms.value.rank - 1,)).value, terms.value.shape[:-1]))
    return total + where((x < 0) & (y < 0), limits.min, x.constant(0))
