"""The discrete Fourier transform."""

import torch
from torch import Tensor

from tracemark.ir.definition import define
from tracemark.ir.types import TensorType, check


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
