"""The views between a complex tensor and its pairs, and the Fourier transform of such pairs."""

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


@define("dft")
class DFT:
    """The forward transform along one axis, unscaled, as pairs of real and imaginary parts.

    The operand's last axis holds such pairs, or has size 1 for a real signal. `onesided` keeps only the frequencies up
    to half the length.
    """

    @staticmethod
    def infer(x: TensorType, *, axis: int, onesided: bool) -> TensorType:
        check(x.dtype.is_floating_point and 0 <= axis < x.rank - 1, "it takes floats, and an axis before the last")
        check(x.shape[-1] == 1 or (x.shape[-1] == 2 and not onesided), "the last axis has the wrong size")
        return x.with_axis(axis, x.shape[axis] // 2 + 1 if onesided else x.shape[axis]).with_axis(x.rank - 1, 2)

    @staticmethod
    def evaluate(x: Tensor, *, axis: int, onesided: bool) -> Tensor:
        if not x.numel():
            return x.new_zeros(DFT.infer(TensorType.of(x), axis=axis, onesided=onesided).shape)  # type: ignore[arg-type]
        parts = x.double().unbind(-1)
        signal = torch.complex(*parts) if len(parts) == 2 else parts[0]
        return torch.view_as_real((torch.fft.rfft if onesided else torch.fft.fft)(signal, dim=axis)).to(x.dtype)
