"""Layers that keep running statistics: batch norm in all its spellings, and instance norm."""

from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.normalization import normalize_instances, saved_statistics
from tracemark.converter.lowerings.random import warn_of_training
from tracemark.ir import Dim, Value, dims
from tracemark.ir.ops.normalization import moments
from tracemark.ir.refusals import Unsupported


def _normalize(
    b: LoweringBuilder, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: float
) -> Value:
    if x.type.numel == 0:
        return x
    weight = b.cast(weight, mean.dtype) if weight else b.full(mean.shape, 1.0, mean.dtype)
    bias = b.cast(bias, mean.dtype) if bias else b.full(mean.shape, 0.0, mean.dtype)
    return b.build("batch_norm", x, weight, bias, mean, variance, epsilon=eps).result


def _track(
    b: LoweringBuilder,
    running: tuple[Value | None, Value | None],
    mean: Value,
    variance: Value,
    count: Dim,
    momentum: float,
) -> None:
    """Move the running statistics towards those of `count` elements."""
    if not isinstance(momentum, int | float):
        raise Unsupported("its momentum is computed when the model runs; call .eval() before exporting")
    for old, new in zip(running, (mean, b.div(b.mul(variance, count), count - 1)), strict=True):
        if old:
            warn_of_training(b, "a norm layer updates its running statistics")
            blended = b.add(b.mul(b.cast(old, new.dtype), 1.0 - momentum), b.mul(new, momentum))
            b.updates[old] = b.cast(blended, old.dtype)


@lowers("aten.native_batch_norm", "aten._native_batch_norm_legit.default")
def native_batch_norm(
    b: LoweringBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    if not x.dtype.is_floating_point:
        raise Unsupported("it normalises integers, which eager allows only if there are none")
    if running_mean and running_variance and not training:
        nothing = b.full((0,), 0.0, x.dtype)
        return _normalize(b, x, weight, bias, running_mean, running_variance, eps), nothing, nothing
    mean, variance = (b.reshape(one, x.shape[1:2]) for one in moments(b, x, (0, *range(2, x.rank))))
    if x.type.numel != 0:
        _track(b, (running_mean, running_variance), mean, variance, x.shape[0] * dims.product(x.shape[2:]), momentum)
    return _normalize(b, x, weight, bias, mean, variance, eps), *saved_statistics(b, mean, variance, eps, x.dtype)


@lowers("aten.batch_norm")
def batch_norm(b: LoweringBuilder, *arguments: Any) -> Value:
    *native_arguments, _use_cudnn = arguments
    return native_batch_norm(b, *native_arguments)[0]


@lowers("aten._native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    b: LoweringBuilder, x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> tuple[Value, ...]:
    return native_batch_norm(b, x, weight, bias, None, None, *settings)


def _in_mode(b: LoweringBuilder, training: bool, *arguments: Any) -> tuple[Value, ...]:
    """Lower a spelling of batch norm that has the training mode in its name instead of among its arguments."""
    x, weight, bias, mean, variance, momentum, eps = arguments
    return native_batch_norm(b, x, weight, bias, mean, variance, training, momentum, eps)


def _with_reserve(b: LoweringBuilder, training: bool, *arguments: Any) -> tuple[Value, ...]:
    """Lower a spelling that also returns cuDNN's scratch space, which is empty on a CPU."""
    return *_in_mode(b, training, *arguments), b.full((0,), 0, torch.uint8)


def _returning_statistics(b: LoweringBuilder, results: tuple[Value, ...], *arguments: Any) -> tuple[Value, ...]:
    """Append the running statistics to the results instead of writing them, as the functional spellings do."""
    return *results, *(b.updates.pop(running, running) for running in arguments[3:5])


lowers("aten._native_batch_norm_legit_no_training")(lambda b, *arguments: _in_mode(b, False, *arguments))
lowers("aten._batch_norm_no_update")(lambda b, *arguments: _with_reserve(b, False, *arguments))
lowers("aten._batch_norm_with_update")(lambda b, *arguments: _with_reserve(b, True, *arguments))
lowers("aten._native_batch_norm_legit_functional")(
    lambda b, *arguments: _returning_statistics(b, native_batch_norm(b, *arguments), *arguments)
)
lowers("aten._batch_norm_with_update_functional")(
    lambda b, *arguments: _returning_statistics(b, _with_reserve(b, True, *arguments), *arguments)
)


@lowers("aten.instance_norm")
def instance_norm(
    b: LoweringBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    use_own_statistics: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    if running_mean and running_variance and not use_own_statistics:
        return _normalize(b, x, weight, bias, running_mean, running_variance, eps)
    if running_mean or running_variance:
        by_sample = moments(b, x, range(2, x.rank))
        mean, variance = (b.reshape(b.reduce_mean(one, axes=(0,)), x.shape[1:2]) for one in by_sample)
        _track(b, (running_mean, running_variance), mean, variance, dims.product(x.shape[2:]), momentum)
    return normalize_instances(b, x, weight, bias, eps)
