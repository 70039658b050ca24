"""Activation functions."""

import math
from functools import partial

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor
from tracemark.converter.lowerings.arithmetic import clamp
from tracemark.converter.lowerings.functions import on_floats, term
from tracemark.ir import Value
from tracemark.ir.formulas.elementary import expm1
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.types import with_axis_replaced


@lowers("aten.relu")
def relu(b: LoweringBuilder, x: Value) -> Value:
    return b.build("relu", x).result


@lowers("aten.gelu")
def gelu(b: LoweringBuilder, x: Value, *, approximate: str) -> Value:
    return b.build("gelu", x, approximate=approximate).result


@lowers("aten.silu")
def silu(b: LoweringBuilder, x: Value) -> Value:
    return b.build("mul", x, b.sigmoid(x)).result


lowers("aten.hardsigmoid")(lambda b, x: b.hard_sigmoid(x))
lowers("aten.hardswish")(lambda b, x: b.mul(x, b.hard_sigmoid(x)))
lowers("aten.mish")(on_floats(lambda x: x * x.softplus().tanh()))


@lowers("aten.log_sigmoid")
def log_sigmoid(b: LoweringBuilder, x: Value) -> Value:
    return (-(-Term(b, x)).softplus()).value


@lowers("aten.hardtanh")
def hardtanh(b: LoweringBuilder, x: Value, lower: Scalar, upper: Scalar) -> Value:
    # Unlike in `clamp`, the bounds take the dtype of the tensor.
    if x.dtype.is_floating_point:
        return clamp(b, x, lower, upper)
    return clamp(b, x, as_tensor(b, lower, x.dtype), as_tensor(b, upper, x.dtype))


@lowers("aten.relu6")
def relu6(b: LoweringBuilder, x: Value) -> Value:
    return hardtanh(b, x, 0, 6)


@lowers("aten.leaky_relu")
def leaky_relu(b: LoweringBuilder, x: Value, slope: Scalar) -> Value:
    if isinstance(slope, int | float):
        return b.build("leaky_relu", x, alpha=float(slope)).result
    return b.build("prelu", x, as_tensor(b, slope, x.dtype)).result


@lowers("aten.prelu")
def prelu(b: LoweringBuilder, x: Value, slopes: Value) -> Value:
    shape = with_axis_replaced((1,) * (x.rank - 1), 0, slopes.type.numel) if x.rank > 1 else ()
    return b.build("prelu", x, b.reshape(slopes, shape)).result


@lowers("aten.elu")
def elu(b: LoweringBuilder, x: Value, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Value:
    wide = Term(b, x).widened()
    if isinstance(alpha, int | float) and input_scale == 1:
        unscaled = wide.elu(alpha=float(alpha))
    else:
        unscaled = where(wide > 0, wide, expm1(wide * term(b, input_scale, wide.dtype)) * term(b, alpha, wide.dtype))
    return (unscaled * term(b, scale, wide.dtype)).to(x.dtype).value


@lowers("aten.softplus")
def softplus(b: LoweringBuilder, x: Value, beta: Scalar, threshold: Scalar) -> Value:
    wide = Term(b, x).widened()
    sharpness = term(b, beta, wide.dtype)
    scaled = wide * sharpness
    smooth = scaled.softplus() / sharpness
    # Past this point the curve rounds to the line that eager switches to.
    is_seamless = isinstance(threshold, int | float) and threshold >= -math.log(torch.finfo(wide.dtype).eps)
    return (smooth if is_seamless else where(scaled > term(b, threshold, wide.dtype), wide, smooth)).to(x.dtype).value


@lowers("aten.threshold")
def threshold(b: LoweringBuilder, x: Value, limit: Scalar, fill: Scalar) -> Value:
    wide = Term(b, x).widened()
    return where(wide <= term(b, limit, wide.dtype), term(b, fill, x.dtype), wide).to(x.dtype).value


def _softmax(kind: str, b: LoweringBuilder, x: Value, dim: int, dtype: torch.dtype | bool | None) -> Value:
    # The private overloads have a flag for float32 where the public ones have a dtype.
    x = b.cast(x, torch.float32 if dtype is True else dtype or x.dtype)
    return b.reshape(b.build(kind, b.with_rank(x, 1), axis=axis_of(x, dim)).result, x.shape)


lowers("aten.softmax.int", "aten._softmax")(partial(_softmax, "softmax"))
lowers("aten.log_softmax.int", "aten._log_softmax")(partial(_softmax, "log_softmax"))


@lowers("aten._safe_softmax")
def safe_softmax(b: LoweringBuilder, x: Value, dim: int, dtype: torch.dtype | None) -> Value:
    """Compute a softmax in which a row of nothing but -inf gives zeros."""
    weights = _softmax("softmax", b, x, dim, dtype)
    visible = b.cast(b.logical_not(b.equal(b.cast(x, weights.dtype), -math.inf)), torch.float32)
    count = b.reduce_sum(visible, axes=(axis_of(x, dim),)) if x.rank else visible
    return b.build("where", b.equal(count, 0), 0, weights).result
