"""What is decided for one op."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True, eq=False)
class Calibration:
    """What the samples showed of a quantised op. The vectors have an entry for each input channel."""

    input_peak: float
    output_peak: float
    weight_norm: float
    """Tells when the weight is no longer the one that was measured with."""
    means: torch.Tensor | None = None
    balance: torch.Tensor | None = None
    """The input is divided by this and the weight multiplied, which moves outliers to where they cost less."""


@dataclass(frozen=True, slots=True)
class Choice:
    floats: str
    """The dtype of its operands and results. Only for an op that is left alone can it be "fp64"."""
    reason: str
    quantization: str | None = None
    calibration: Calibration | None = None

    @property
    def precision(self) -> str:
        return self.quantization or self.floats
