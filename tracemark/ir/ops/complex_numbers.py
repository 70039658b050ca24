"""The two views between a complex tensor and its pairs: a real tensor with a trailing axis of 2."""

import torch
from torch import Tensor

from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.types import TensorType, broadcast, check


@define("view_as_real")
class ViewAsReal:
    @staticmethod
    def infer(z: TensorType) -> TensorType:
        check(z.dtype.is_complex, "the operand is not complex")
        return TensorType(z.dtype.to_real(), (*z.shape, 2))

    @staticmethod
    def evaluate(z: Tensor) -> Tensor:
        return torch.view_as_real(z.resolve_conj())


@define("view_as_complex")
class ViewAsComplex:
    @staticmethod
    def infer(pairs: TensorType) -> TensorType:
        check(pairs.dtype in (torch.float16, torch.float32, torch.float64), "no complex dtype has such parts")
        check(pairs.shape[-1:] == (2,), "the last axis does not hold pairs")
        return TensorType(pairs.dtype.to_complex(), pairs.shape[:-1])

    @staticmethod
    def evaluate(pairs: Tensor) -> Tensor:
        return torch.complex(pairs[..., 0], pairs[..., 1])


def as_pairs(b: Builder, z: Value) -> Value:
    return b.build("view_as_real", z).result


def from_pairs(b: Builder, pairs: Value) -> Value:
    return b.build("view_as_complex", pairs).result


def as_parts(b: Builder, z: Value) -> tuple[Value, Value]:
    """Return the real and the imaginary part."""
    pairs = as_pairs(b, z)
    return b.select(pairs, -1, 0), b.select(pairs, -1, 1)


def from_parts(b: Builder, real: Value, imaginary: Value) -> Value:
    shape = broadcast(real.shape, imaginary.shape)
    return from_pairs(b, b.concat([b.unsqueeze(b.expand(part, shape), -1) for part in (real, imaginary)], -1))


def conjugate_pairs(b: Builder, pairs: Value) -> Value:
    return b.build("mul", pairs, b.constant(torch.tensor([1, -1], dtype=pairs.dtype, device="cpu"))).result
