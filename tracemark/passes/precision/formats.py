"""Defines the named precisions, and the choice that is made for one op."""

from dataclasses import dataclass, field
from enum import StrEnum

import torch

from tracemark.errors import UsageError
from tracemark.ir.constants import Constant
from tracemark.ir.ops.quantization import FP8
from tracemark.ir.types import dtype_name

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, slots=True)
class Quantization:
    """A quantised format, which stores a weight as small numbers, its codes, and the scales that multiply them."""

    codes: torch.dtype
    bits: int
    largest_code: int
    activations: str
    """How activations are scaled, as `quantized_linear` takes it: "float", "row", "tensor" or "static"."""
    weights_only: str
    """The format that an op gets when only its weight can be quantised."""
    finer: str | None
    """The format that a budget tries next, before floats."""
    cost: float
    """The cost relative to floats: in bytes when only the weights are quantised, and otherwise in time."""

    @property
    def can_saturate(self) -> bool:
        """Whether the codes meet uint8 activations, of which x86 without VNNI adds two products in 16 bits."""
        return self.codes == torch.int8 and self.activations != "float"


QUANTIZATIONS = {
    "int8": Quantization(torch.int8, 8, 127, "float", "int8", None, 0.27),
    "int4": Quantization(torch.int8, 4, 7, "float", "int4", "int8", 0.16),
    "fp8": Quantization(FP8, 8, 448, "float", "fp8", None, 0.25),
    "int8-dynamic": Quantization(torch.int8, 8, 127, "row", "int8", None, 0.76),
    "int8-dynamic-tensor": Quantization(torch.int8, 8, 127, "tensor", "int8", "int8-dynamic", 0.65),
    "int8-static": Quantization(torch.int8, 8, 127, "static", "int8", None, 0.6),
    "fp8-static": Quantization(FP8, 8, 448, "static", "fp8", None, 0.6),
}

INT8_CACHE = "int8-cache"
"""The precision of an attention whose key-value cache is stored as int8."""

NAMES = (*FLOATS, *QUANTIZATIONS, INT8_CACHE)


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in NAMES:
        raise UsageError(f"the precision {name!r} is unknown; choose one of: {', '.join(NAMES)}")


def dtype_label(dtype: torch.dtype) -> str:
    """Return a dtype's name as debug records spell it, such as "fp16"."""
    return next((name for name, one in FLOATS.items() if one == dtype), dtype_name(dtype).replace("float64", "fp64"))


class Rounding(StrEnum):
    """How the scales and the codes are found, for an int4 weight or an int8 one that can saturate."""

    CLIPPED = "clipped"
    """What plans of version 1 mean: the best of a few fractions of an int4 block's peak, and int8 codes up to 64."""
    NEAREST = "nearest"
    """The nearest codes, for scales that are fitted by least squares in int4, and as small as is safe in int8."""
    COMPENSATED = "compensated"
    """Scales and codes that keep the layer's results on the samples."""


@dataclass(frozen=True, slots=True, eq=False)
class Calibration:
    """What the samples showed of a quantised op. The vectors have an entry for each input channel."""

    input_peak: float
    output_peak: float
    weight_norm: float
    """The norm of the weight that was measured with, which shows when the weight has changed."""
    means: torch.Tensor | None = None
    balance: torch.Tensor | None = None
    """The input is divided by this and the weight multiplied, which moves outliers to where they cost less."""


@dataclass(frozen=True, slots=True)
class Choice:
    """The precision that is decided for one op, and the reason."""

    floats: str
    """The dtype of the op's operands and results. Only for an op that is left alone can it be "fp64"."""
    reason: str
    quantization: str | None = None
    calibration: Calibration | None = None
    rounding: Rounding = Rounding.NEAREST
    """It applies only if `has_rounding`."""
    compensated: tuple[Constant, Constant] | None = None
    """The codes and the scales of compensated rounding. A plan does not store them."""
    cache_ranges: torch.Tensor | None = field(default=None, compare=False)
    """For an int8 cache, the largest magnitude that each feature can hold, by head, in the keys and then the values."""

    @property
    def precision(self) -> str:
        return INT8_CACHE if self.cache_ranges is not None else self.quantization or self.floats

    @property
    def has_rounding(self) -> bool:
        form = QUANTIZATIONS.get(self.quantization or "")
        return form is not None and (form.bits == 4 or form.can_saturate)

    @property
    def is_compensated(self) -> bool:
        return self.quantization == "int4" and self.rounding is Rounding.COMPENSATED
