"""Normalisation composites."""

from collections.abc import Sequence

import torch

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.graph import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.types import TensorType, check, common_dtype, shapes_differ


def _infer_trailing_norm(
    x: TensorType, weight: TensorType, bias: TensorType | None = None, *, epsilon: float
) -> TensorType:
    check(common_dtype(x, weight, bias).is_floating_point and 0 < weight.rank <= x.rank, "it takes floats and a weight")
    for parameter in (weight, bias or weight):
        check(not shapes_differ(parameter.shape, x.shape[-weight.rank :]), "a parameter does not fit the last axes")
    return x


def mean_and_squares(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return the mean, and the sum of the squared deviations from it, in float32 or wider.

    Where the mean dwarfs the spread, its rounding error counts. That error is the mean of the deviations, so both
    results are corrected by it.
    """
    wide = widened(b, x)
    rough = b.reduce_mean(wide, axes=axes)
    deviations = b.sub(wide, rough)
    surplus = b.reduce_sum(deviations, axes=axes)
    error = b.div(surplus, dims.maximum(dims.product(x.shape[axis] for axis in axes), 1))
    excess = b.minimum(b.mul(surplus, error), torch.finfo(wide.dtype).max)
    squares = b.sub(b.reduce_sum(b.mul(deviations, deviations), axes=axes), excess)
    return b.add(rough, error), b.maximum(squares, 0.0)


def moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return the mean and the biased variance, in float32 or wider."""
    mean, squares = mean_and_squares(b, x, axes)
    return mean, b.div(squares, dims.product(x.shape[axis] for axis in axes))


def per_channel(b: Builder, parameter: Value, rank: int) -> Value:
    """Lay a vector along axis 1 of a tensor with `rank` axes."""
    return b.reshape(parameter, parameter.shape + (1,) * (rank - 2))


@define("layer_norm")
class LayerNorm:
    """Normalises over as many trailing axes as the weight has."""

    infer = staticmethod(_infer_trailing_norm)

    @staticmethod
    def decompose(b: Builder, x: Value, weight: Value, bias: Value | None = None, *, epsilon: float) -> Value:
        mean, variance = moments(b, x, range(x.rank - weight.rank, x.rank))
        normal = b.div(b.sub(widened(b, x), mean), b.sqrt(b.add(variance, epsilon)))
        scaled = b.mul(normal, widened(b, weight))
        return b.cast(b.add(scaled, widened(b, bias)) if bias else scaled, x.dtype)


@define("rms_norm")
class RMSNorm:
    """Normalises in float32 or wider, rounds to the input's dtype, and only then applies the weight."""

    @staticmethod
    def infer(x: TensorType, weight: TensorType, *, epsilon: float) -> TensorType:
        return _infer_trailing_norm(x, weight, epsilon=epsilon)

    @staticmethod
    def decompose(b: Builder, x: Value, weight: Value, *, epsilon: float) -> Value:
        wide, axes = widened(b, x), range(x.rank - weight.rank, x.rank)
        normal = b.div(wide, b.sqrt(b.add(b.reduce_mean(b.pow(wide, 2.0), axes=axes), epsilon)))
        scaled: Value = b.mul(b.cast(normal, x.dtype), weight)
        return scaled


@define("skip_rms_norm")
class SkipRMSNorm:
    """Gives `x + skip`, and its `rms_norm`."""

    @staticmethod
    def infer(x: TensorType, skip: TensorType, weight: TensorType, *, epsilon: float) -> tuple[TensorType, ...]:
        check(not x.conflicts_with(skip), "the terms differ in type")
        return x, RMSNorm.infer(x, weight, epsilon=epsilon)

    @staticmethod
    def decompose(b: Builder, x: Value, skip: Value, weight: Value, *, epsilon: float) -> tuple[Value, ...]:
        total = b.add(x, skip)
        return total, b.rms_norm(total, weight, epsilon=epsilon)


@define("batch_norm")
class BatchNorm:
    """Normalises axis 1 by given statistics. The parameters may be wider than `x`."""

    @staticmethod
    def infer(x: TensorType, *parameters: TensorType, epsilon: float) -> TensorType:
        check(len(parameters) == 4 and x.rank >= 2, "it takes a batch, a weight, a bias, a mean and a variance")
        check(not any(shapes_differ(one.shape, x.shape[1:2]) for one in parameters), "a parameter does not fit")
        common_dtype(*parameters)
        return x

    @staticmethod
    def scale_and_shift(b: Builder, *parameters: Value, epsilon: float) -> tuple[Value, Value]:
        weight, bias, mean, variance = (widened(b, parameter) for parameter in parameters)
        scale = b.div(weight, b.sqrt(b.add(variance, epsilon)))
        return scale, b.sub(bias, b.mul(mean, scale))

    @staticmethod
    def decompose(b: Builder, x: Value, *parameters: Value, epsilon: float) -> Value:
        scale, shift = (
            per_channel(b, one, x.rank) for one in BatchNorm.scale_and_shift(b, *parameters, epsilon=epsilon)
        )
        return b.cast(b.add(b.mul(b.cast(x, scale.dtype), scale), shift), x.dtype)


@define("instance_norm")
class InstanceNorm:
    """Normalises each channel of each sample over the axes after the second."""

    @staticmethod
    def infer(x: TensorType, weight: TensorType, bias: TensorType, *, epsilon: float) -> TensorType:
        check(common_dtype(x, weight, bias).is_floating_point and x.rank > 2, "it takes floats with a spatial axis")
        check(not any(shapes_differ(one.shape, x.shape[1:2]) for one in (weight, bias)), "a parameter does not fit")
        return x

    @staticmethod
    def decompose(b: Builder, x: Value, weight: Value, bias: Value, *, epsilon: float) -> Value:
        mean, variance = moments(b, x, range(2, x.rank))
        weight, bias = (per_channel(b, widened(b, one), x.rank) for one in (weight, bias))
        scale = b.div(weight, b.sqrt(b.add(variance, epsilon)))
        return b.cast(b.add(b.mul(b.sub(widened(b, x), mean), scale), bias), x.dtype)
