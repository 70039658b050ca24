"""Pooling and resizing of `[batch, channels, *spatial]`. Each attribute has one entry for each spatial axis."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tracemark.ir.definition import define
from tracemark.ir.ops.products import Ints, torch_padding, window_count
from tracemark.ir.types import Shape, TensorType, check

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _infer_pool(x: TensorType, *, kernel: Ints, strides: Ints, before: Ints, after: Ints) -> TensorType:
    check(x.rank == len(kernel) + 2 and x.dtype.is_floating_point, "it takes floats with a batch and channels")
    check(all(max(pads) < size for size, *pads in zip(kernel, before, after, strict=True)), "a window is all padding")
    padded = [size + first + last for size, first, last in zip(x.shape[2:], before, after, strict=True)]
    return x.with_shape((*x.shape[:2], *map(window_count, padded, kernel, strides)))


@define("max_pool")
class MaxPool:
    infer = staticmethod(_infer_pool)

    @staticmethod
    def evaluate(x: Tensor, *, kernel: Ints, strides: Ints, before: Ints, after: Ints) -> Tensor:
        padded = F.pad(x, torch_padding(before, after), value=-math.inf)
        pooled: Tensor = getattr(F, f"max_pool{len(kernel)}d")(padded, kernel, strides)
        return pooled


@define("avg_pool")
class AvgPool:
    """Averages each window. The padding counts as zeros with `count_padding`, and is otherwise left out."""

    @staticmethod
    def infer(x: TensorType, *, count_padding: bool, **window: Ints) -> TensorType:
        return _infer_pool(x, **window)

    @staticmethod
    def evaluate(x: Tensor, *, kernel: Ints, strides: Ints, before: Ints, after: Ints, count_padding: bool) -> Tensor:
        def padded_mean(values: Tensor) -> Tensor:
            padded = F.pad(values.to(torch.promote_types(x.dtype, torch.float32)), torch_padding(before, after))
            mean: Tensor = getattr(F, f"avg_pool{len(kernel)}d")(padded, kernel, strides)
            return mean

        share = 1 if count_padding else padded_mean(x.new_ones(1, 1, *x.shape[2:]))
        return (padded_mean(x) / share).to(x.dtype)


@define("resize")
class Resize:
    """Interpolates to the spatial `sizes`. The mode is "linear" or "cubic"."""

    @staticmethod
    def infer(x: TensorType, *, sizes: Shape, mode: str, align_corners: bool) -> TensorType:
        check(x.rank == len(sizes) + 2 and x.dtype.is_floating_point, "it takes floats with a batch and channels")
        check(mode in ("linear", "cubic"), "the mode is unknown")
        return x.with_shape((*x.shape[:2], *sizes))

    @staticmethod
    def evaluate(x: Tensor, *, sizes: tuple[int, ...], mode: str, align_corners: bool) -> Tensor:
        name = "bicubic" if mode == "cubic" else _LINEAR_MODES[len(sizes)]
        return F.interpolate(x, sizes, mode=name, align_corners=align_corners)


@define("repeat_pixels")
class RepeatPixels:
    """Nearest-neighbour enlargement by a whole factor on each spatial axis."""

    @staticmethod
    def infer(x: TensorType, *, factors: Ints) -> TensorType:
        check(x.rank == len(factors) + 2, "it takes a batch and channels")
        return x.with_shape(size * factor for size, factor in zip(x.shape, (1, 1, *factors), strict=True))

    @staticmethod
    def evaluate(x: Tensor, *, factors: Ints) -> Tensor:
        for axis, factor in enumerate(factors, 2):
            x = x.repeat_interleave(factor, axis)
        return x
