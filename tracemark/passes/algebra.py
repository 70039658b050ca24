"""Simplifies arithmetic by identities that hold exactly for every input, NaN and signed zeros included."""

import math
from collections.abc import Sequence

import torch

from tracemark.ir import Builder, Op, Rules, Value, dims
from tracemark.ir.integer_bounds import integer_bounds
from tracemark.ir.matching import either_order, producer, uniform_number
from tracemark.ir.types import is_integer

RULES = Rules()

_LOSSLESS_CASTS = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
    torch.uint8: (torch.int16, torch.int32, torch.int64),
    torch.int8: (torch.int16, torch.int32, torch.int64),
    torch.int16: (torch.int32, torch.int64),
    torch.int32: (torch.int64,),
}


@RULES.on("add", "sub", "mul", "div", "pow", "logical_and", "logical_or")
def drop_neutral_operand(b: Builder, op: Op) -> Value | None:
    """`x * 1 -> x`, and likewise `x / 1`, `x ** 1`, `x + 0`, `x - 0`, `x & True` and `x | False`."""
    orders = [(op.operands[0], op.operands[1])] if op.kind in ("sub", "div", "pow") else either_order(op)
    return next((b.expand(x, op.result.shape) for x, other in orders if _is_neutral(op.kind, other)), None)


def _is_neutral(kind: str, operand: Value) -> bool:
    number = uniform_number(operand)
    if kind in ("add", "sub") and isinstance(number, float):
        # -0.0 + 0.0 is 0.0, so only one of the two zeros changes nothing.
        return number == 0 and (math.copysign(1, number) < 0) == (kind == "add")
    return number == (1 if kind in ("mul", "div", "pow", "logical_and") else 0)


@RULES.on("logical_not", "neg")
def drop_double_negation(b: Builder, op: Op) -> Value | None:
    """`-(-x) -> x` and `~(~x) -> x`."""
    inner = producer(op.operands[0], op.kind)
    return inner.operands[0] if inner else None


@RULES.on("where")
def choose_known_side(b: Builder, op: Op) -> Value | None:
    """`where(True, x, y) -> x` and `where(False, x, y) -> y`."""
    choice = uniform_number(op.operands[0])
    return None if choice is None else b.expand(op.operands[1 if choice else 2], op.result.shape)


@RULES.on("where")
def drop_choice_between_equals(b: Builder, op: Op) -> Value | None:
    """`where(c, x, x) -> x`."""
    _, taken, otherwise = op.operands
    return b.expand(taken, op.result.shape) if taken is otherwise else None


@RULES.on("cast")
def skip_lossless_cast(b: Builder, op: Op) -> Value | None:
    """`x.to(wider).to(dtype) -> x.to(dtype)` and `x.to(x.dtype) -> x`."""
    (x,) = op.operands
    if x.dtype == op["dtype"]:
        return x
    inner = producer(x, "cast")
    if inner and (inner.operands[0].dtype == torch.bool or x.dtype in _LOSSLESS_CASTS.get(inner.operands[0].dtype, ())):
        return b.cast(inner.operands[0], op["dtype"])
    return None


@RULES.on("less", "less_equal")
def decide_comparison(b: Builder, op: Op) -> Value | None:
    """`x <= y -> True` where the bounds of the integers prove it, as in a mask built from `arange(n) >= 0`."""
    if not is_integer(op.operands[0].dtype):
        return None
    (_, left), (right, _) = map(integer_bounds, op.operands)
    return b.full(op.result.shape, True, torch.bool) if dims.at_most(left + (op.kind == "less"), right) else None


@RULES.on("check_indices")
def drop_proved_check(b: Builder, op: Op) -> Value | None:
    """`check_indices(i) -> i` where the bounds of `i` prove that it is in range."""
    low, high = integer_bounds(op.operands[0])
    is_inside = dims.at_most(-op["size"] if op["from_end"] else 0, low) and dims.at_most(high + 1, op["size"])
    return op.operands[0] if is_inside else None


@RULES.on("require")
def drop_met_requirement(b: Builder, op: Op) -> Sequence[Value] | None:
    """`require(True) -> nothing`."""
    return () if uniform_number(op.operands[0]) else None
