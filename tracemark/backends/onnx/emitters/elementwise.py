"""Elementwise ops, with guards where ONNX Runtime's kernels are too rough."""

import math
from collections.abc import Sequence

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits, onnx_dtype
from tracemark.ir import Op, Value
from tracemark.ir.formulas.trigonometry import MOST_EXACT_QUARTERS, QUARTER_TURN_PARTS
from tracemark.ir.matching import REARRANGING, producer, uniform_number
from tracemark.ir.types import is_half
from tracemark.passes.target import Quirk

_SAME_NAME = (
    *("exp", "log", "sqrt", "reciprocal", "erf", "floor", "ceil", "round", "neg", "abs", "relu"),
    *("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("add", "sub", "mul", "div", "pow", "equal", "less"),
    *("leaky_relu", "elu"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
)

_KEEPING_PROPORTION = (*REARRANGING, "mul", "div", "neg", "abs", "cast", "concat", "gather", "where")
_MAGNIFYING = ("log", "sqrt", "pow", "reciprocal", "less", "less_equal", "equal", "top_k", "argmax", "argmin")

_SOFTPLUS_IS_LINEAR = 40.0
_E5M2_OVERFLOW = 61440.0

_OP_TYPES = {
    **{kind: kind.title().replace("_", "") for kind in _SAME_NAME},
    "remainder": "Mod",
    "minimum": "Min",
    "maximum": "Max",
    "logical_not": "Not",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "prelu": "PRelu",
    "less_equal": "LessOrEqual",
}


@emits(*_OP_TYPES)
def direct(w: NodeWriter, op: Op, *operands: str, **attributes: float) -> str:
    return w.node(_OP_TYPES[op.kind], *operands, **attributes)


@emits("is_nan")
def is_nan(w: NodeWriter, op: Op, x: str) -> str:
    # OpenCV's IsNaN gives any answer for a scalar.
    return w.node("IsNaN", x) if op.result.rank else w.node("Not", w.node("Equal", x, x))


@emits("sigmoid")
def sigmoid(w: NodeWriter, op: Op, x: str) -> str:
    """Emit Sigmoid, or `1 / (1 + exp(-x))` where the relative error matters.

    ONNX Runtime's kernel is accurate only in absolute terms, and gives 0 below -18. That does for a gate between
    layers, which it also fuses, but a probability may be ranked or have its log taken.
    """
    is_gate = op.result.dtype == torch.float32 and _only_scales(op.result) and not shows_small_errors(op.result)
    if Quirk.ROUGH_ACTIVATIONS not in w.quirks or is_half(op.result.dtype) or is_gate:
        return w.node("Sigmoid", x)
    return w.node("Reciprocal", w.node("Add", w.node("Exp", w.node("Neg", x)), w.scalar(1.0, op.result.dtype)))


def _only_scales(gate: Value) -> bool:
    return all(
        isinstance(user, Op)
        and (user.kind == "mul" or (user.kind in ("reshape", "expand") and _only_scales(user.result)))
        for user in gate.users
    )


def shows_small_errors(value: Value) -> bool:
    """Return whether a small absolute error in the value would be returned or magnified before a sum swamps it."""
    return _reaches(value, _MAGNIFYING, or_returned=True)


def _reaches(value: Value, kinds: Sequence[str], or_returned: bool) -> bool:
    """Return whether the value, or a multiple of it, is a divisor or an operand of one of these kinds of op."""
    pending, seen = [value], {value}
    while pending:
        for user in (current := pending.pop()).users:
            if not isinstance(user, Op):
                if or_returned:
                    return True
            elif user.kind in kinds or (user.kind == "div" and user.operands[1] is current):
                return True
            elif user.kind in _KEEPING_PROPORTION and user.result not in seen:
                seen.add(user.result)
                pending.append(user.result)
    return False


@emits("where")
def where(w: NodeWriter, op: Op, condition: str, taken: str, otherwise: str) -> str:
    """Emit Where, and restore a zero's sign if a reciprocal would show it, as in division, `atan2` or `copysign`."""
    chosen, dtype = w.node("Where", condition, taken, otherwise), op.result.dtype
    if Quirk.UNSIGNED_ZEROS not in w.quirks or not dtype.is_floating_point or not _may_choose_minus_zero(op):
        return chosen
    if not _reaches(op.result, ("reciprocal",), or_returned=False):
        return chosen
    zero, one, minus_one = (w.scalar(number, dtype) for number in (0.0, 1.0, -1.0))
    inverse = w.node("Where", condition, w.node("Div", one, taken), w.node("Div", one, otherwise))
    is_negative = w.node("Less", w.node("Add", chosen, inverse), zero)
    return w.node("Mul", w.node("Abs", chosen), w.node("Where", is_negative, minus_one, one))


def _may_choose_minus_zero(op: Op) -> bool:
    """Return whether a `where` can give -0.0, unlike guards such as `where(n == 0, 1, n)` or `where(n > 0, n, 1)`."""
    condition, taken, otherwise = op.operands
    sides = {taken, otherwise}
    if (
        (test := producer(condition, "equal"))
        and uniform_number(test.operands[1]) == 0
        and test.operands[0] is otherwise
    ):
        sides = {taken}
    if (test := producer(condition, "less")) and test.operands[1] is taken:
        least = uniform_number(test.operands[0])
        sides = {otherwise} if isinstance(least, float) and least >= 0 else sides
    return any((number := uniform_number(side)) is None or str(number) == "-0.0" for side in sides)


@emits("sin", "cos")
def wave(w: NodeWriter, op: Op, x: str) -> str:
    """Emit Sin or Cos. In float64, measure `x` from the nearest root, near which ONNX Runtime loses all digits."""
    if Quirk.ROUGH_ACTIVATIONS not in w.quirks or op.result.dtype != torch.float64:
        return w.node(op.kind.title(), x)

    def apply(op_type: str, tensor: str, number: float) -> str:
        return w.node(op_type, tensor, w.scalar(float(number), torch.float64))

    if op.kind == "sin":
        plain = w.node("Sin", x)
    else:  # ONNX Runtime has no Cos in float64 before 1.29.
        half = w.node("Sin", apply("Mul", x, 0.5))
        plain = apply("Add", apply("Mul", w.node("Mul", half, half), -2), 1)
    # The roots lie at 2 * half_turns - lead quarter turns.
    lead = int(op.kind == "cos")
    half_turns = w.node("Round", apply("Add", apply("Div", x, math.pi), lead / 2))
    quarters, rest = apply("Sub", apply("Mul", half_turns, 2), lead), x
    for part in QUARTER_TURN_PARTS:
        rest = w.node("Sub", rest, apply("Mul", quarters, part))
    is_odd = w.node("Abs", w.node("Mod", half_turns, w.scalar(2.0, torch.float64), fmod=1))
    precise = w.node("Mul", w.node("Sin", rest), apply("Add", apply("Mul", is_odd, -2), 1))
    size = w.node("Abs", x)
    is_reduced = w.node("And", apply("Greater", size, 1), apply("Less", size, MOST_EXACT_QUARTERS))
    return w.node("Where", is_reduced, precise, plain)


@emits("tanh")
def tanh(w: NodeWriter, op: Op, x: str) -> str:
    """Emit Tanh, clipped in float32: ONNX Runtime overshoots 1 near x = 8, which would make `log(1 - y * y)` NaN."""
    y = w.node("Tanh", x)
    dtype = op.result.dtype
    overshoots = Quirk.ROUGH_ACTIVATIONS in w.quirks and dtype == torch.float32
    return w.node("Clip", y, w.scalar(-1.0, dtype), w.scalar(1.0, dtype)) if overshoots else y


@emits("softplus")
def softplus(w: NodeWriter, op: Op, x: str) -> str:
    """Emit Softplus, but pass on a large number, on which OpenCV's kernel overflows. Mish's tanh hides that."""
    y = w.node("Softplus", x)
    if all(isinstance(user, Op) and user.kind == "tanh" for user in op.result.users):
        return y
    return w.node("Where", w.node("Greater", x, w.scalar(_SOFTPLUS_IS_LINEAR, op.result.dtype)), x, y)


@emits("hard_sigmoid")
def hard_sigmoid(w: NodeWriter, op: Op, x: str) -> str:
    return w.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@emits("fmod")
def fmod(w: NodeWriter, op: Op, a: str, b: str) -> str:
    return w.node("Mod", a, b, fmod=1)


@emits("cast")
def cast(w: NodeWriter, op: Op, x: str, *, dtype: torch.dtype) -> str:
    if dtype != torch.float8_e5m2:
        return w.cast(x, dtype)
    # Eager overflows to infinity. ONNX Runtime gives NaN for the numbers that overflow only by being rounded up.
    x = x if op.operands[0].dtype == torch.float32 else w.cast(x, torch.float32)
    overflows = w.node("GreaterOrEqual", w.node("Abs", x), w.scalar(_E5M2_OVERFLOW, torch.float32))
    x = w.node("Where", overflows, w.node("Mul", x, w.scalar(math.inf, torch.float32)), x)
    return w.node("Cast", x, to=onnx_dtype(dtype), saturate=0)


@emits("clip")
def clip(w: NodeWriter, op: Op, x: str, *, lower: float, upper: float) -> str:
    return w.node("Clip", x, w.scalar(lower, op.result.dtype), w.scalar(upper, op.result.dtype))
