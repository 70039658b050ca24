import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op

_SAME_NAME = (
    *("exp", "log", "sqrt", "reciprocal", "erf", "sigmoid", "floor", "ceil", "round", "neg", "abs", "relu"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("add", "sub", "mul", "div", "pow", "equal", "less", "where"),
    *("leaky_relu", "elu", "softplus"),
    *("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
)

OP_TYPES = {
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


@emits(*OP_TYPES)
def direct(w: NodeWriter, op: Op, *operands: str, **attributes: float) -> str:
    return w.node(OP_TYPES[op.kind], *operands, **attributes)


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
