"""Recognises GELU written by hand, in its erf and tanh forms, however the products are grouped."""

import math
from collections import defaultdict

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.matching import single_use_producer, split_number, uniform_number
from tracemark.ir.ops.activations import GELU_CUBIC, GELU_TANH_SCALE

RULES = Rules()

_Polynomial = dict[int, float]

_FORMS: dict[str, tuple[str, _Polynomial]] = {
    "erf": ("none", {1: math.sqrt(0.5)}),
    "tanh": ("tanh", {1: GELU_TANH_SCALE, 3: GELU_TANH_SCALE * GELU_CUBIC}),
}
_DEEPEST = 6


@RULES.on("mul", "div")
def recognize_gelu(b: Builder, op: Op) -> Value | None:
    """Replace `x / 2 * (1 + gate)` with one op, where the gate is the erf or tanh of GELU's polynomial in `x`.

    Before:
        scaled = div(x, 1.4142135)
        gate = erf(scaled)
        shifted = add(gate, 1.0)
        half = mul(x, 0.5)
        y = mul(half, shifted)
    After:
        y = gelu(x, approximate="none")
    """
    if not op.result.dtype.is_floating_point:
        return None
    for gate, others in _gates(op, _DEEPEST):
        x = _variable(gate.operands[0])
        approximate, expected = _FORMS[gate.kind]
        rest: _Polynomial | None = {0: 1.0}
        for other, exponent in others:
            rest = _times(rest, _power(_polynomial(other, x, _DEEPEST), exponent))
        inner = _polynomial(gate.operands[0], x, _DEEPEST)
        if x.type == op.result.type and _matches(rest, {1: 0.5}, x.dtype) and _matches(inner, expected, x.dtype):
            return b.build("gelu", x, approximate=approximate).result
    return None


def _gates(product: Op, depth: int) -> list[tuple[Op, list[tuple[Value, int]]]]:
    """List the ways to write the product as `(1 + gate) * others`, the others with exponent 1 or -1."""
    left, right = product.operands
    sides = [(left, (right, -1))] if product.kind == "div" else [(left, (right, 1)), (right, (left, 1))]
    found = []
    for side, other in sides:
        shifted = split_number(single_use_producer(side, "add"))
        if shifted and shifted[1] == 1 and (gate := single_use_producer(shifted[0], *_FORMS)):
            found.append((gate, [other]))
        elif depth and (inner := single_use_producer(side, "mul", "div")):
            found += [(gate, [*others, other]) for gate, others in _gates(inner, depth - 1)]
    return found


def _variable(argument: Value) -> Value:
    """Return the value that the gate's argument is a polynomial in: the first one with readers elsewhere."""
    while step := single_use_producer(argument, "mul", "div", "add", "pow"):
        argument = next((operand for operand in step.operands if uniform_number(operand) is None), step.operands[0])
    return argument


def _polynomial(value: Value, x: Value, depth: int) -> _Polynomial | None:
    if value is x:
        return {1: 1.0}
    if isinstance(number := uniform_number(value), float):
        return {0: number}
    if not depth or not (op := single_use_producer(value, "mul", "div", "add", "pow")):
        return None
    left, right = (_polynomial(operand, x, depth - 1) for operand in op.operands)
    if left is None or right is None:
        return None
    if op.kind == "add":
        return {degree: left.get(degree, 0) + right.get(degree, 0) for degree in left.keys() | right.keys()}
    if op.kind == "pow":
        return _power(left, int(right[0])) if right in ({0: 2}, {0: 3}) else None
    return _times(left, _power(right, 1 if op.kind == "mul" else -1))


def _times(a: _Polynomial | None, b: _Polynomial | None) -> _Polynomial | None:
    if a is None or b is None:
        return None
    product: _Polynomial = defaultdict(float)
    for a_degree, a_factor in a.items():
        for b_degree, b_factor in b.items():
            product[a_degree + b_degree] += a_factor * b_factor
    return product


def _power(base: _Polynomial | None, exponent: int) -> _Polynomial | None:
    if exponent < 0:
        return {0: 1 / base[0]} if base and base.keys() == {0} and base[0] else None
    return base if exponent == 1 else _times(base, _power(base, exponent - 1))


def _matches(found: _Polynomial | None, expected: _Polynomial, dtype: torch.dtype) -> bool:
    """Return whether two polynomials are equal, up to the rounding of their constants to the dtype."""
    tolerance = 2 * torch.finfo(dtype).eps
    if found is None or found.keys() != expected.keys():
        return False
    return all(math.isclose(found[degree], factor, rel_tol=tolerance) for degree, factor in expected.items())
