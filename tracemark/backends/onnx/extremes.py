"""Tells which extreme values a tensor may hold, so that an emitter guards only against those that can occur."""

import math

from tracemark.ir import Op, Value
from tracemark.ir.matching import before_rearranging, either_order, producer, uniform_number


def may_hold_nan(x: Value, depth: int = 4) -> bool:
    """Return whether `x` may hold NaN, looking back far enough to clear a mask, or a quantised activation."""
    x = before_rearranging(x)
    if not x.dtype.is_floating_point or _is_scaled_integer(x):
        return False
    if isinstance(number := uniform_number(x), float):
        return math.isnan(number)
    passing = producer(x, "cast", "where", "relu", "clip", "max_pool")
    return not (passing and depth) or any(may_hold_nan(one, depth - 1) for one in passing.operands)


def may_be_negative(x: Value) -> bool:
    return not producer(_before_selecting(x), "relu", "sigmoid", "hard_sigmoid", "softmax", "abs", "exp")


def may_hold_minus_infinity(x: Value) -> bool:
    """Return whether `x` may hold -inf. Most activations turn that into a number or into NaN."""
    x = _before_selecting(x)
    if bounded := producer(x, "clip"):
        return bool(bounded["lower"] == -math.inf)
    is_bounded = producer(x, "tanh", "gelu", "elu") or _is_self_gated(producer(x, "mul")) or _is_scaled_integer(x)
    return may_be_negative(x) and not is_bounded


def _before_selecting(x: Value) -> Value:
    while pool := producer(x := before_rearranging(x), "max_pool"):
        x = pool.operands[0]
    return x


def _is_self_gated(product: Op | None) -> bool:
    """Return whether the op is SiLU or hard swish."""
    gates = ((x, producer(gate, "sigmoid", "hard_sigmoid")) for x, gate in (either_order(product) if product else ()))
    return any(gate and gate.operands[0] is x for x, gate in gates)


def _is_scaled_integer(x: Value) -> bool:
    op = producer(x, "dequantize")
    return bool(op and not op.operands[0].dtype.is_floating_point and op.operands[1].constant)
