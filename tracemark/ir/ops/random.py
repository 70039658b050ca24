"""The one source of randomness. Every distribution is a formula in it."""

import torch
from torch import Tensor

from tracemark.ir.definition import define
from tracemark.ir.types import Shape, TensorType, check


@define("random_uniform", random=True)
class RandomUniform:
    """Independent draws from [0, 1)."""

    @staticmethod
    def infer(*, shape: Shape, dtype: torch.dtype) -> TensorType:
        check(dtype in (torch.float32, torch.float64), "it gives float32 or float64")
        return TensorType(dtype, shape)

    @staticmethod
    def evaluate(*, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.rand(shape, dtype=dtype)
