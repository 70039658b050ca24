"""Activations that targets often have a kernel for."""

import math

import torch

from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.formulas import elementary
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, broadcast, check, common_dtype, is_half

GELU_CUBIC = 0.044715
GELU_TANH_SCALE = math.sqrt(2 / math.pi)


def widened(b: Builder, x: Value) -> Value:
    """Cast a 16-bit value to float32. Eager computes in float32 and rounds once, so a decomposition must too."""
    return b.cast(x, torch.float32) if is_half(x.dtype) else x


@define("gelu", elementwise=True)
class Gelu:
    @staticmethod
    def infer(x: TensorType, *, approximate: str) -> TensorType:
        check(x.dtype.is_floating_point and approximate in ("none", "tanh"), "it takes floats, and 'none' or 'tanh'")
        return x

    @staticmethod
    def decompose(b: Builder, x: Value, *, approximate: str) -> Value:
        wide = widened(b, x)
        if approximate == "tanh":
            cubic = b.add(wide, b.mul(b.pow(wide, 3.0), GELU_CUBIC))
            gate = b.tanh(b.mul(cubic, GELU_TANH_SCALE))
        else:
            gate = b.erf(b.div(wide, math.sqrt(2)))
        return b.cast(b.mul(b.mul(wide, 0.5), b.add(gate, 1.0)), x.dtype)


class _FloatActivation:
    @staticmethod
    def infer(x: TensorType, **parameters: float) -> TensorType:
        check(x.dtype.is_floating_point, "it takes floats")
        return x


@define("leaky_relu", elementwise=True)
class LeakyRelu(_FloatActivation):
    @staticmethod
    def decompose(b: Builder, x: Value, *, alpha: float) -> Value:
        wide = Term(b, x).widened()
        return where(wide > 0, wide, wide * alpha).to(x.dtype).value


@define("elu", elementwise=True)
class Elu(_FloatActivation):
    @staticmethod
    def decompose(b: Builder, x: Value, *, alpha: float) -> Value:
        wide = Term(b, x).widened()
        return where(wide > 0, wide, elementary.expm1(wide) * alpha).to(x.dtype).value


@define("hard_sigmoid", elementwise=True)
class HardSigmoid(_FloatActivation):
    @staticmethod
    def decompose(b: Builder, x: Value) -> Value:
        return ((Term(b, x).widened() + 3).clip(lower=0.0, upper=6.0) / 6).to(x.dtype).value


@define("softplus", elementwise=True)
class Softplus(_FloatActivation):
    @staticmethod
    def decompose(b: Builder, x: Value) -> Value:
        return elementary.softplus(Term(b, x).widened()).to(x.dtype).value


@define("prelu", elementwise=True)
class PRelu:
    @staticmethod
    def infer(x: TensorType, slope: TensorType) -> TensorType:
        check(
            common_dtype(x, slope).is_floating_point and slope.rank <= x.rank, "it takes floats, and a slope that fits"
        )
        return x.with_shape(broadcast(x.shape, slope.shape))

    @staticmethod
    def decompose(b: Builder, x: Value, slope: Value) -> Value:
        return b.build("where", b.greater(x, 0), x, b.mul(x, slope)).result
