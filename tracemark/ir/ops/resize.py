"""Resampling of `[batch, channels, *spatial]`."""

import torch.nn.functional as F
from torch import Tensor

from tracemark.ir.definition import define
from tracemark.ir.ops.convolution import Ints
from tracemark.ir.types import Shape, TensorType, check

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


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
