"""TensorRT computes in int32 and int64 alone, and has no bitwise ops and no integer matrix product."""

from collections.abc import Sequence
from functools import partial

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.constants import Recipe
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.matching import producer, uniform
from tracemark.ir.types import is_integer

RULES = Rules()

CARRIERS = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    torch.uint32: torch.int64,
}
"""The dtype that holds each narrow one between the graph's inputs and its outputs."""

QUANTIZING = ("quantize", "dequantize")
"""To these, a byte stands for a float, and TensorRT takes it as it is."""


@RULES.on()
def carry_wide(b: Builder, op: Op) -> Sequence[Value] | None:
    """The casts that this leaves between two such ops become a wrap."""
    if op.kind in ("cast", *QUANTIZING) or op.regions or op.definition.opaque:
        return None
    if not any(one.dtype in CARRIERS for one in op.operands):
        return None
    wide = b.build(op.kind, *(b.cast(one, CARRIERS.get(one.dtype, one.dtype)) for one in op.operands), **op.attributes)
    return [b.cast(new, old.dtype) for new, old in zip(wide.results, op.results, strict=True)]


@RULES.on("cast")
def skip_narrow_tensor(b: Builder, op: Op) -> Value | None:
    (x,), dtype = op.operands, op["dtype"]
    if x.dtype in CARRIERS and x.constant:
        recipe = Recipe(op.result.type, ("cast", dtype), partial(torch.Tensor.to, dtype=dtype), (x.constant,))
        return b.constant(recipe)
    if x.dtype in CARRIERS and (narrowing := producer(x, "cast")):
        return b.cast(_wrapped(b, narrowing.operands[0], x.dtype), dtype)
    # What TensorRT's cast makes of a number out of range is not specified.
    if dtype in CARRIERS and not _is_wrapped(x, dtype):
        return b.cast(_wrapped(b, x, dtype), dtype)
    return None


def _wrapped(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    limits = torch.iinfo(dtype)
    if _is_wrapped(x, dtype):
        return x
    whole = Term(b, x).to(torch.int64 if x.dtype == torch.int64 else CARRIERS[dtype])
    if not limits.min:
        return whole.remainder(1 << limits.bits).value
    return ((whole - limits.min).remainder(1 << limits.bits) + limits.min).value


def _is_wrapped(x: Value, dtype: torch.dtype) -> bool:
    limits = torch.iinfo(dtype)
    if limits.min:
        shift = producer(x, "add")
        if not shift or uniform(shift.operands[1]) != limits.min:
            return False
        x = shift.operands[0]
    modulo = producer(x, "remainder")
    return modulo is not None and uniform(modulo.operands[1]) == 1 << limits.bits


@RULES.on("bitwise_not")
def complement(b: Builder, op: Op) -> Value:
    return (-1 - Term(b, op.operands[0])).value


@RULES.on("bitwise_and", "bitwise_or", "bitwise_xor")
def combine_bits(b: Builder, op: Op) -> Value | None:
    if op.result.dtype not in (torch.int32, torch.int64):
        return None
    x, y = (Term(b, one) for one in op.operands)
    both = _common_bits(x, y)
    if op.kind == "bitwise_and":
        return b.expand(both.value, op.result.shape)
    # Sums of numbers that share no bit cannot overflow.
    return ((x - both) + (y - both if op.kind == "bitwise_xor" else y)).value


def _common_bits(x: Term, y: Term) -> Term:
    b, limits = x.b, torch.iinfo(x.dtype)
    for number, mask in ((x, uniform(y.value)), (y, uniform(x.value))):
        if isinstance(mask, int) and 0 <= mask < limits.max and (mask + 1).bit_count() == 1:
            return number.remainder(mask + 1)
    powers = Term(b, b.constant(1 << torch.arange(limits.bits - 1, dtype=x.dtype, device="cpu")))

    def bits(number: Term) -> Term:
        """Along a new last axis, without the sign."""
        unsigned = number - where(number < 0, limits.min, number.constant(0))
        return (Term(b, b.unsqueeze(unsigned.value, -1)) / powers).remainder(2)

    terms = bits(x) * bits(y) * powers
    total = Term(b, b.reshape(terms.reduce_sum(axes=(terms.value.rank - 1,)).value, terms.value.shape[:-1]))
    return total + where((x < 0) & (y < 0), limits.min, x.constant(0))


@RULES.on("matmul")
def sum_products(b: Builder, op: Op) -> Value | None:
    if not is_integer(op.result.dtype):
        return None
    products = b.mul(b.unsqueeze(op.operands[0], -1), b.unsqueeze(op.operands[1], -3))
    return b.reshape(b.reduce_sum(products, axes=(products.rank - 2,)), op.result.shape)
