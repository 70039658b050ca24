"""Elementwise ops, with guards where ONNX Runtime's kernels are too rough."""

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, Value
from tracemark.passes.target import Quirk

_SAME_NAME = (
    *("exp", "log", "sqrt", "reciprocal", "erf", "floor", "ceil", "round", "neg", "abs", "relu"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("add", "sub", "mul", "div", "pow", "equal", "less", "where"),
    *("leaky_relu", "elu", "softplus"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
)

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
    "is_nan": "IsNaN",
    "less_equal": "LessOrEqual",
}


@emits(*_OP_TYPES)
def direct(w: NodeWriter, op: Op, *operands: str, **attributes: float) -> str:
    return w.node(_OP_TYPES[op.kind], *operands, **attributes)


@emits("sigmoid")
def sigmoid(w: NodeWriter, op: Op, x: str) -> str:
    """ONNX Runtime's kernel is accurate only in absolute terms, and gives 0 below -18.

    That does for a gate, which it also fuses. A probability may be ranked, or have its logarithm taken.
    """
    is_gate = op.result.dtype == torch.float32 and _only_scales(op.result)
    if Quirk.ROUGH_ACTIVATIONS not in w.quirks or op.result.dtype == torch.float16 or is_gate:
        return w.node("Sigmoid", x)
    return w.node("Reciprocal", w.node("Add", w.node("Exp", w.node("Neg", x)), w.scalar(1.0, op.result.dtype)))


def _only_scales(gate: Value) -> bool:
    return all(
        isinstance(user, Op)
        and (user.kind == "mul" or (user.kind in ("reshape", "expand") and _only_scales(user.result)))
        for user in gate.users
    )


@emits("tanh")
def tanh(w: NodeWriter, op: Op, x: str) -> str:
    """ONNX Runtime's float32 kernel overshoots 1 near x = 8, which would make `log(1 - y * y)` NaN."""
    y = w.node("Tanh", x)
    dtype = op.result.dtype
    overshoots = Quirk.ROUGH_ACTIVATIONS in w.quirks and dtype == torch.float32
    return w.node("Clip", y, w.scalar(-1.0, dtype), w.scalar(1.0, dtype)) if overshoots else y


@emits("hard_sigmoid")
def hard_sigmoid(w: NodeWriter, op: Op, x: str) -> str:
    return w.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@emits("fmod")
def fmod(w: NodeWriter, op: Op, a: str, b: str) -> str:
    return w.node("Mod", a, b, fmod=1)


@emits("cast")
def cast(w: NodeWriter, op: Op, x: str, *, dtype: torch.dtype) -> str:
    return w.cast(x, dtype)


@emits("clip")
def clip(w: NodeWriter, op: Op, x: str, *, lower: float, upper: float) -> str:
    return w.node("Clip", x, w.scalar(lower, op.result.dtype), w.scalar(upper, op.result.dtype))
