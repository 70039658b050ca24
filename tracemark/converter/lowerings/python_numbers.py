"""Arithmetic on Python numbers that depend on sizes or data, and the export's assertions about them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import set_grad_enabled, sym_log2
from tracemark.converter.importer.lowering import LoweringBuilder, lowers, operator_named
from tracemark.converter.importer.promotion import RuntimeNumber, Scalar, as_tensor
from tracemark.ir import Dim, SymDim, Value, dims
from tracemark.ir.refusals import Unsupported


def _is_size(number: Scalar) -> bool:
    return isinstance(number, int | SymDim)


def _wide(b: LoweringBuilder, *numbers: Scalar) -> list[Value]:
    """Turn numbers into tensors of the dtype that Python computes in: float64, or near enough int64 for ints."""
    dtype = torch.int64 if all(map(_is_size, numbers)) else torch.float64
    return [as_tensor(b, number, dtype) for number in numbers]


def _depends_on_data(b: LoweringBuilder) -> bool:
    """Return whether the user's current expression has a value that the example's sizes alone do not give."""
    expected = b.node.meta.get("val") if b.node and not b.context.active_calls else None
    return isinstance(expected, torch.SymInt) and expected.node.hint is None


def _is_finite(b: LoweringBuilder, x: Value) -> Value:
    return b.build("less", b.abs(x), math.inf).result


def _float_result(b: LoweringBuilder, result: Value, *numbers: Scalar) -> RuntimeNumber:
    """Return the result as a number, checked to be finite if the operands are.

    Python raises an error otherwise, as for `1 / 0` and `sqrt(-1)`. The arithmetic in torch's decompositions stands for
    C++, which does not, so it is left unchecked.
    """
    if not b.context.active_calls:
        is_fine = _is_finite(b, result)
        for given in (one.value for one in numbers if isinstance(one, RuntimeNumber)):
            is_fine = b.logical_or(is_fine, b.logical_not(_is_finite(b, b.cast(given, torch.float64))))
        b.require(is_fine, message="Python raises an error for these numbers, such as for a division by zero")
    return RuntimeNumber(result)


def _quotient(b: LoweringBuilder, result: Value, divisor: Scalar) -> RuntimeNumber:
    if not isinstance(divisor, int | float) and not b.context.active_calls:
        b.require(as_tensor(b, divisor, torch.bool), message="division by zero")
    return RuntimeNumber(result)


def _as_int(b: LoweringBuilder, value: Value) -> Dim:
    """Turn a tensor into a size, with the range and example value that the export has for the current node."""
    expected = b.node.meta.get("val") if b.node and not b.context.active_calls else None
    if not isinstance(expected, torch.SymInt):
        return b.as_size(value)
    lower, upper = b.context.data_ranges(expected.node.expr)
    scalar = b.cast(b.reshape(value, ()), torch.int64)
    if math.isfinite(lower):
        b.require(b.less_equal(int(lower), scalar), message=f"expected a value of at least {lower}")
    if math.isfinite(upper):
        b.require(b.less_equal(scalar, int(upper)), message=f"expected a value of at most {upper}")
    return b.as_size(scalar, lower, upper, expected.node.hint)


@lowers("aten.sym_size")
def size(b: LoweringBuilder, x: Value, dim: int | None = None) -> Any:
    return list(x.shape) if dim is None else x.shape[dim]


@lowers("aten.sym_numel")
def numel(b: LoweringBuilder, x: Value) -> Dim:
    return x.type.numel


@lowers("aten.item", "aten._local_scalar_dense")
def item(b: LoweringBuilder, x: Value) -> Scalar:
    if x.dtype == torch.bool:
        return RuntimeNumber(b.reshape(x, ()))
    return RuntimeNumber(b.cast(b.reshape(x, ()), torch.float64)) if x.dtype.is_floating_point else _as_int(b, x)


def _arithmetic(on_sizes: Callable[..., Dim], op: str, b: LoweringBuilder, *numbers: Scalar) -> Scalar:
    if all(map(_is_size, numbers)):
        return on_sizes(*numbers)
    result: Value = b.call(operator_named(op), *_wide(b, *numbers))
    is_int = all(_is_size(one) or (isinstance(one, RuntimeNumber) and one.value.dtype == torch.bool) for one in numbers)
    if is_int:
        return b.as_size(result)
    return _quotient(b, result, numbers[1]) if on_sizes in (operator.floordiv, operator.mod) else RuntimeNumber(result)


for _function, _on_sizes, _op in (
    (operator.add, operator.add, "aten.add.Tensor"),
    (operator.sub, operator.sub, "aten.sub.Tensor"),
    (operator.mul, operator.mul, "aten.mul.Tensor"),
    (operator.floordiv, operator.floordiv, "aten.floor_divide.default"),
    (operator.mod, operator.mod, "aten.remainder.Tensor"),
    (operator.neg, operator.neg, "aten.neg.default"),
    (operator.abs, lambda size: dims.maximum(size, -size), "aten.abs.default"),
    (torch.sym_min, dims.minimum, "aten.minimum.default"),
    (torch.sym_max, dims.maximum, "aten.maximum.default"),
):
    lowers(_function)(partial(_arithmetic, _on_sizes, _op))


@lowers(torch.sym_sum)
def total(b: LoweringBuilder, *numbers: Any) -> Any:
    terms = numbers[0] if isinstance(numbers[0], Sequence) else numbers
    return reduce(partial(b.call, operator.add), terms)


@lowers(operator.pos)
def positive(b: LoweringBuilder, number: Scalar) -> Scalar:
    return number


@lowers(operator.truediv)
def divide(b: LoweringBuilder, left: Scalar, right: Scalar) -> Scalar:
    return _quotient(b, b.div(as_tensor(b, left, torch.float64), as_tensor(b, right, torch.float64)), right)


@lowers(operator.pow)
def power(b: LoweringBuilder, base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(base, int | SymDim) and isinstance(exponent, int) and exponent >= 0:
        return dims.product([base] * exponent)
    if _is_size(base) and isinstance(exponent, SymDim):
        b.ensure_at_most(0, exponent)
        return _as_int(b, b.call(aten.pow.Tensor_Tensor, *_wide(b, base, exponent)))
    result = b.pow(as_tensor(b, base, torch.float64), as_tensor(b, exponent, torch.float64))
    return _float_result(b, result, base, exponent)


@lowers(operator.lshift)
def shift_left(b: LoweringBuilder, number: Scalar, bits: Scalar) -> Any:
    return b.call(operator.mul, number, power(b, 2, bits))


@lowers(operator.rshift)
def shift_right(b: LoweringBuilder, number: Scalar, bits: Scalar) -> Any:
    return b.call(operator.floordiv, number, power(b, 2, bits))


@lowers(torch.sym_float)
def to_float(b: LoweringBuilder, number: Scalar) -> Scalar:
    return RuntimeNumber(as_tensor(b, number, torch.float64))


def _float_function(kind: str, b: LoweringBuilder, number: Scalar) -> Scalar:
    return _float_result(b, b.build(kind, as_tensor(b, number, torch.float64)).result, number)


for _kind in ("sqrt", "sin", "cos", "tanh"):
    lowers(getattr(torch, f"_sym_{_kind}"))(partial(_float_function, _kind))


@lowers(sym_log2)
def log2(b: LoweringBuilder, number: Scalar) -> Scalar:
    x = as_tensor(b, number, torch.float64)
    estimate = b.div(b.log(x), math.log(2))
    # Sizes are rounded up to powers of two with this, so it must be exact on them.
    return _float_result(b, b.where(b.equal(b.pow(2.0, b.round(estimate)), x), b.round(estimate), estimate), number)


def _to_int(rounding: str | None, b: LoweringBuilder, number: Scalar) -> Scalar:
    if isinstance(number, int | SymDim):
        return number
    value = as_tensor(b, number, torch.float64)
    if _depends_on_data(b):
        b.require(_is_finite(b, value), message="NaN and infinity cannot be made an int")
    return _as_int(b, b.build(rounding, value).result if rounding else value)


lowers(math.floor)(partial(_to_int, "floor"))
lowers(math.ceil)(partial(_to_int, "ceil"))
lowers(math.trunc, torch.sym_int)(partial(_to_int, None))


@lowers(round)
def round_(b: LoweringBuilder, number: Scalar, digits: int | None = None) -> Scalar:
    if digits is not None:
        raise Unsupported("Python rounds to decimal digits exactly, which a graph cannot; round a tensor instead")
    return _to_int("round", b, number)


def _compare(strict: bool, b: LoweringBuilder, left: Scalar, right: Scalar) -> Scalar:
    if isinstance(left, int | SymDim) and isinstance(right, int | SymDim) and dims.at_most(left + strict, right):
        return True
    return RuntimeNumber(b.build("less" if strict else "less_equal", *_wide(b, left, right)).result)


lowers(operator.lt)(partial(_compare, True))
lowers(operator.le)(partial(_compare, False))
lowers(operator.gt)(lambda b, left, right: _compare(True, b, right, left))
lowers(operator.ge)(lambda b, left, right: _compare(False, b, right, left))


@lowers(operator.eq)
def equal(b: LoweringBuilder, left: Scalar, right: Scalar) -> Scalar:
    return True if _is_size(left) and left == right else RuntimeNumber(b.equal(*_wide(b, left, right)))


@lowers(operator.ne)
def not_equal(b: LoweringBuilder, left: Scalar, right: Scalar) -> Scalar:
    return negate(b, equal(b, left, right))


@lowers(torch.sym_not, operator.not_)
def negate(b: LoweringBuilder, truth: Scalar) -> Scalar:
    return RuntimeNumber(b.logical_not(as_tensor(b, truth, torch.bool)))


def _connective(name: str, b: LoweringBuilder, left: Scalar, right: Scalar) -> Scalar:
    if all(isinstance(one, bool | RuntimeNumber) for one in (left, right)):
        return RuntimeNumber(
            b.build(f"logical_{name}", *(as_tensor(b, one, torch.bool) for one in (left, right))).result
        )
    return _as_int(b, b.build(f"bitwise_{name}", *(as_tensor(b, one, torch.int64) for one in (left, right))).result)


for _function, _name in ((operator.and_, "and"), (operator.or_, "or"), (operator.xor, "xor")):
    lowers(_function)(partial(_connective, _name))


@lowers(torch.sym_ite)
def choose(b: LoweringBuilder, condition: Scalar, taken: Scalar, otherwise: Scalar) -> Scalar:
    chosen = b.where(as_tensor(b, condition, torch.bool), *_wide(b, taken, otherwise))
    return _as_int(b, chosen) if chosen.dtype == torch.int64 else RuntimeNumber(chosen)


@lowers("aten._assert_scalar", "aten._assert_async")
def require(b: LoweringBuilder, condition: Scalar | Value, message: str = "an assertion failed") -> None:
    b.require(b.reshape(as_tensor(b, condition, torch.bool), ()), message=message)


@lowers("aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
def constrain(b: LoweringBuilder, size: Dim, *, min: int | None, max: int | None) -> None:
    for low, high in ((min, size), (size, max)):
        if low is not None and high is not None:
            b.check_sizes(low, "<=", high)


@lowers("aten._assert_tensor_metadata", set_grad_enabled)
def settled_at_export(b: LoweringBuilder, *args: Any, **kwargs: Any) -> None:
    """Build nothing, since dtypes and devices are fixed in the IR, and there are no gradients."""
