"""Pooling over `[batch, channels, *spatial]`. Each attribute has one entry a spatial axis."""

import math

import torch.nn.functional as F
from torch import Tensor

from tracemark.ir.definition import define
from tracemark.ir.ops.convolution import Ints, torch_padding, window_count
from tracemark.ir.types import TensorType, check


@define("max_pool")
class MaxPool:
    @staticmethod
    def infer(x: TensorType, *, kernel: Ints, strides: Ints, before: Ints, after: Ints, dilations: Ints) -> TensorType:
        check(x.rank == len(kernel) + 2 and x.dtype.is_floating_point, "it takes floats with a batch and channels")
        padded = [size + first + last for size, first, last in zip(x.shape[2:], before, after, strict=True)]
        return x.with_shape((*x.shape[:2], *map(window_count, padded, kernel, strides, dilations)))

    @staticmethod
    def evaluate(x: Tensor, *, kernel: Ints, strides: Ints, before: Ints, after: Ints, dilations: Ints) -> Tensor:
        padded = F.pad(x, torch_padding(before, after), value=-math.inf)
        pooled: Tensor = getattr(F, f"max_pool{len(kernel)}d")(padded, kernel, strides, 0, dilations)
        return pooled
