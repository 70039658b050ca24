"""Activations that targets often have a kernel for."""

import math

import torch

from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, check, is_half

GELU_CUBIC = 0.044715
GELU_TANH_SCALE = math.sqrt(2 / math.pi)


def widened(b: Builder, x: Value) -> Value:
    """Eager computes a 16-bit op in float32 and rounds once, so its decomposition must too."""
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
