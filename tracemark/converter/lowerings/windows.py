"""What the lowerings of convolution, pooling and resizing ask about their settings."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from tracemark.ir import Dim
from tracemark.ir.types import is_half

Sizes: TypeAlias = Sequence[Dim]


def has_layer_kernels(dtype: torch.dtype) -> bool:
    """Return whether runtimes can convolve, pool and resize this dtype. Other dtypes take the general form."""
    return dtype == torch.float32 or is_half(dtype)


def per_axis(values: Sizes, count: int) -> list[Dim]:
    """Return a setting for each of `count` spatial axes. torch lets one number stand for them all."""
    return list(values) * count if len(values) == 1 else list(values)


def all_static(*groups: Sizes) -> bool:
    return all(isinstance(size, int) for group in groups for size in group)
