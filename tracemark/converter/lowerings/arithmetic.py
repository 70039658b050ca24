"""Elementwise arithmetic, comparisons and logic."""

from functools import partial

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import (
    Argument,
    Scalar,
    as_tensor,
    computing_dtype,
    float_result_dtype,
    promoted,
    result_dtype,
)
from tracemark.ir import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.elementwise import FLOAT_FUNCTIONS
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import is_integer

_ROUNDINGS = ("floor", "ceil", "round")
_ON_BOOLS = {"add": "logical_or", "mul": "logical_and", "maximum": "logical_or", "minimum": "logical_and"}


def _float_function(kind: str, b: LoweringBuilder, x: Value) -> Value:
    if kind in _ROUNDINGS and not x.dtype.is_floating_point:
        return x
    return b.build(kind, b.cast(x, float_result_dtype(x.dtype))).result


for _kind in FLOAT_FUNCTIONS:
    lowers(f"aten.{_kind}.default")(partial(_float_function, _kind))
    if _kind != "sigmoid":  # torch has no primitive for it.
        lowers(f"prims.{_kind}")(partial(_float_function, _kind))


@lowers("aten.rsqrt", "prims.rsqrt")
def rsqrt(b: LoweringBuilder, x: Value) -> Value:
    dtype = float_result_dtype(x.dtype)
    return b.cast(b.reciprocal(b.sqrt(widened(b, b.cast(x, dtype)))), dtype)


@lowers("aten.neg", "prims.neg")
def neg(b: LoweringBuilder, x: Value) -> Value:
    return b.build("neg", x).result


@lowers("aten.abs", "prims.abs")
def abs_(b: LoweringBuilder, x: Value) -> Value:
    return x if x.dtype == torch.bool else b.build("abs", x).result


def binary(kind: str, b: LoweringBuilder, x: Argument, y: Argument, dtype: torch.dtype | None = None) -> Value:
    """Build an elementwise op of two arguments, with eager's promotion unless the result's `dtype` is given."""
    dtype = dtype or result_dtype(x, y)
    wide = computing_dtype(dtype, x, y)
    kind = _ON_BOOLS.get(kind, kind) if dtype == torch.bool else kind
    return b.cast(b.build(kind, as_tensor(b, x, wide), as_tensor(b, y, wide)).result, dtype)


for _kind in ("mul", "maximum", "minimum"):
    lowers(f"aten.{_kind}", f"prims.{_kind}")(partial(binary, _kind))
lowers("aten.max.other")(partial(binary, "maximum"))
lowers("aten.min.other")(partial(binary, "minimum"))


def _scaled_sum(kind: str, b: LoweringBuilder, x: Argument, y: Argument, alpha: Scalar = 1) -> Value:
    dtype = result_dtype(x, y)
    return binary(kind, b, x, y if alpha == 1 else binary("mul", b, y, alpha, dtype), dtype)


lowers("aten.add", "prims.add")(partial(_scaled_sum, "add"))
lowers("aten.sub", "prims.sub")(partial(_scaled_sum, "sub"))


@lowers("aten.rsub")
def rsub(b: LoweringBuilder, x: Value, y: Argument, alpha: Scalar = 1) -> Value:
    return _scaled_sum("sub", b, y, x, alpha)


@lowers("aten.div.Tensor", "aten.div.Scalar", "aten.true_divide")
def divide(b: LoweringBuilder, x: Argument, y: Argument) -> Value:
    return binary("div", b, x, y, float_result_dtype(result_dtype(x, y)))


lowers("prims.div")(partial(binary, "div"))


@lowers("aten.pow", "prims.pow")
def power(b: LoweringBuilder, base: Argument, exponent: Argument) -> Value:
    dtype = result_dtype(base, exponent)
    if dtype == torch.bool:
        return b.build("logical_or", as_tensor(b, base, dtype), b.logical_not(as_tensor(b, exponent, dtype))).result
    if isinstance(exponent, float) and abs(exponent) == 0.5 and dtype != torch.float16:
        # Eager takes a root here, which differs from a power at -inf.
        radicand = as_tensor(b, base, dtype)
        return b.build("sqrt", radicand).result if exponent > 0 else rsqrt(b, radicand)
    if is_integer(dtype) and isinstance(exponent, int) and exponent < 0:
        raise Unsupported("eager does not raise integers to a negative power; cast the base to a float")
    return binary("pow", b, base, exponent)


@lowers("aten.square")
def square(b: LoweringBuilder, x: Value) -> Value:
    return power(b, x, 2)


def _ignoring_nan(kind: str, b: LoweringBuilder, x: Value, y: Value) -> Value:
    x, y = promoted(b, x, y)
    if x.dtype.is_floating_point:
        x, y = b.where(b.is_nan(x), y, x), b.where(b.is_nan(y), x, y)
    return binary(kind, b, x, y)


lowers("aten.fmax", "prims.fmax")(partial(_ignoring_nan, "maximum"))
lowers("aten.fmin", "prims.fmin")(partial(_ignoring_nan, "minimum"))


@lowers("aten.clamp", "aten.clip")
def clamp(b: LoweringBuilder, x: Value, lower: Argument | None, upper: Argument | None = None) -> Value:
    # When the bounds cross, the upper one wins.
    bounds = {kind: bound for kind, bound in (("maximum", lower), ("minimum", upper)) if bound is not None}
    dtype = result_dtype(x, *bounds.values())
    x = b.cast(x, dtype)
    if dtype.is_floating_point and isinstance(lower, int | float) and isinstance(upper, int | float) and lower <= upper:
        return b.build("clip", x, lower=float(lower), upper=float(upper)).result
    for kind, bound in bounds.items():
        x = binary(kind, b, x, as_tensor(b, bound, dtype), dtype)
    return x


lowers("aten.clamp_min")(clamp)
lowers("aten.clamp_max")(lambda b, x, upper: clamp(b, x, None, upper))


def _compare(kind: str, swap: bool, b: LoweringBuilder, x: Argument, y: Argument) -> Value:
    operands = promoted(b, y, x) if swap else promoted(b, x, y)
    if kind != "equal" and operands[0].dtype == torch.bool:
        operands = [b.cast(operand, torch.uint8) for operand in operands]
    return b.build(kind, *operands).result


lowers("aten.eq", "prims.eq")(partial(_compare, "equal", False))
lowers("aten.lt", "prims.lt")(partial(_compare, "less", False))
lowers("aten.le", "prims.le")(partial(_compare, "less_equal", False))
lowers("aten.gt", "prims.gt")(partial(_compare, "less", True))
lowers("aten.ge", "prims.ge")(partial(_compare, "less_equal", True))
lowers("aten.ne", "prims.ne")(lambda b, x, y: b.logical_not(_compare("equal", False, b, x, y)))


def _logical(name: str, b: LoweringBuilder, *operands: Value) -> Value:
    return b.build(f"logical_{name}", *(b.cast(operand, torch.bool) for operand in operands)).result


def _bitwise(name: str, b: LoweringBuilder, *arguments: Argument) -> Value:
    operands = promoted(b, *arguments)
    return b.build(f"{'bitwise' if is_integer(operands[0].dtype) else 'logical'}_{name}", *operands).result


for _name in ("not", "and", "or", "xor"):
    lowers(f"aten.logical_{_name}")(partial(_logical, _name))
    lowers(f"aten.bitwise_{_name}", f"prims.bitwise_{_name}")(partial(_bitwise, _name))
for _name in ("and", "or", "xor"):
    lowers(f"aten.__{_name}__")(partial(_bitwise, _name))


@lowers("aten.isnan")
def isnan(b: LoweringBuilder, x: Value) -> Value:
    return b.build("is_nan", x).result if x.dtype.is_floating_point else b.full(x.shape, False, torch.bool)


@lowers("aten.where.self", "aten.where.ScalarSelf", "aten.where.ScalarOther", "aten.where.Scalar", "prims.where")
def where(b: LoweringBuilder, condition: Value, x: Argument, y: Argument) -> Value:
    return b.build("where", b.cast(condition, torch.bool), *promoted(b, x, y)).result


@lowers("aten.masked_fill")
def masked_fill(b: LoweringBuilder, x: Value, mask: Value, fill: Argument) -> Value:
    return b.build("where", mask, as_tensor(b, fill, x.dtype), x).result
