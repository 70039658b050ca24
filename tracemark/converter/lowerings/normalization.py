"""Layers that normalise each sample by its own statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.ops.normalization import moments, per_channel


def _parameter_dtype(x: Value, *parameters: Value | None) -> torch.dtype:
    """Return the dtype of the parameters, or of `x` if there are none. A 16-bit input may have float32 parameters."""
    return next((one.dtype for one in parameters if one), x.dtype)


def saved_statistics(b: Builder, mean: Value, variance: Value, eps: float, dtype: torch.dtype) -> tuple[Value, Value]:
    """Return the mean and the inverse deviation, which the native operators give for the backward pass."""
    return b.cast(mean, dtype), b.cast(b.reciprocal(b.sqrt(b.add(variance, eps))), dtype)


@lowers("aten.layer_norm")
def layer_norm(
    b: LoweringBuilder,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    cudnn: bool = False,
) -> Value:
    if x.type.numel == 0:
        return x
    dtype = _parameter_dtype(x, weight, bias)
    weight = weight or b.full(x.shape[-len(shape) :], 1.0, dtype)
    return b.cast(b.layer_norm(b.cast(x, dtype), weight, bias, epsilon=eps), x.dtype)


@lowers("aten.native_layer_norm")
def native_layer_norm(
    b: LoweringBuilder, x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    mean, variance = moments(b, x, range(x.rank - len(shape), x.rank))
    if dims.product(shape) == 0:
        mean, variance = b.full(mean.shape, 0.0, mean.dtype), b.full(mean.shape, torch.nan, mean.dtype)
    statistics = saved_statistics(b, mean, variance, eps, x.dtype)
    return layer_norm(b, x, shape, weight, bias, eps), *statistics


@lowers("aten.rms_norm")
def rms_norm(b: LoweringBuilder, x: Value, shape: Sequence[Dim], weight: Value | None, eps: float | None) -> Any:
    if x.dtype.is_complex or (weight and weight.dtype != x.dtype):
        return NotImplemented
    if x.type.numel == 0:
        return x
    epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return b.rms_norm(x, weight or b.full(x.shape[-len(shape) :], 1.0, x.dtype), epsilon=epsilon)


def normalize_instances(b: Builder, x: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    if x.type.numel == 0:
        return x
    dtype = _parameter_dtype(x, weight, bias)
    weight, bias = weight or b.full(x.shape[1:2], 1.0, dtype), bias or b.full(x.shape[1:2], 0.0, dtype)
    return b.cast(b.instance_norm(b.cast(x, dtype), weight, bias, epsilon=eps), x.dtype)


def _grouped(b: Builder, x: Value, groups: int) -> Value:
    """Reshape to `[batch, groups, rows, columns]`. A large image is summed quickest and most accurately by row."""
    *others, columns = x.shape[2:] or (1,)
    return b.reshape(x, (x.shape[0], groups, x.shape[1] // groups * dims.product(others), columns))


@lowers("aten.group_norm")
def group_norm(
    b: LoweringBuilder, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, cudnn: bool = False
) -> Value:
    grouped = _grouped(b, b.cast(x, _parameter_dtype(x, weight, bias)), groups)
    result = b.reshape(normalize_instances(b, grouped, None, None, eps), x.shape)
    if weight and bias:
        # With these statistics, batch norm scales and shifts in one pass.
        mean, variance = (b.full(weight.shape, number, weight.dtype) for number in (0.0, 1.0))
        return b.cast(b.batch_norm(result, weight, bias, mean, variance, epsilon=0.0), x.dtype)
    if weight:
        result = b.mul(result, per_channel(b, weight, x.rank))
    if bias:
        result = b.add(result, per_channel(b, bias, x.rank))
    return b.cast(result, x.dtype)


@lowers("aten.native_group_norm")
def native_group_norm(
    b: LoweringBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    pixels: Dim,
    groups: int,
    eps: float,
) -> tuple[Value, ...]:
    mean, variance = (b.reshape(one, (x.shape[0], groups)) for one in moments(b, _grouped(b, x, groups), (2, 3)))
    statistics = saved_statistics(b, mean, variance, eps, x.dtype)
    return group_norm(b, x, groups, weight, bias, eps), *statistics
