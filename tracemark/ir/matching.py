"""Questions that rewrite rules ask about a value."""

from collections.abc import Iterator

from tracemark.ir.constants import Number
from tracemark.ir.graph import Op, Value

REARRANGING = ("reshape", "transpose", "expand", "slice")
"""The kinds of op that only move, repeat or drop the elements of their one operand."""
PRODUCTS = ("linear", "quantized_linear", "nibble_linear", "matmul", "conv", "conv_transpose")
"""The kinds of op that may multiply by a weight, and so take most of a model's time."""


def producer(value: Value, *kinds: str) -> Op | None:
    """Return the op that makes `value`, if it is of one of these kinds."""
    return value.op if value.op is not None and value.op.kind in kinds else None


def single_use_producer(value: Value, *kinds: str) -> Op | None:
    """Return the `producer` only if `value` has a single reader, so that absorbing the op saves its work."""
    return producer(value, *kinds) if len(value.users) == 1 else None


def before_rearranging(value: Value) -> Value:
    """Return the tensor that the elements of `value` come from."""
    while moved := producer(value, *REARRANGING):
        value = moved.operands[0]
    return value


def uniform_number(value: Value) -> Number | None:
    """Return the number that every element of `value` is known to equal, if there is one."""
    while broadcast := producer(value, "expand"):
        value = broadcast.operands[0]
    return value.constant.uniform_value if value.constant else None


def either_order(op: Op) -> Iterator[tuple[Value, Value]]:
    """Yield the operands of a commutative op, both ways round."""
    a, b = op.operands
    yield a, b
    yield b, a


def split_number(op: Op | None) -> tuple[Value, float] | None:
    """Return `(x, n)` if a commutative op combines `x` with the float `n` and keeps `x`'s type."""
    for x, other in either_order(op) if op else ():
        if op and isinstance(number := uniform_number(other), float) and x.type == op.result.type:
            return x, number
    return None
