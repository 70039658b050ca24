"""Normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.refusals import Unsupported
from tracemark.ir import Dim, Value


@lowers(aten.layer_norm)
def layer_norm(
    b: LoweringBuilder,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    cudnn: bool,
) -> Value:
    dtype = (weight or bias or x).dtype
    weight = weight or b.full(x.shape[-len(shape) :], 1.0, dtype)
    return b.cast(b.layer_norm(b.cast(x, dtype), weight, bias, epsilon=eps), x.dtype)


@lowers(aten.rms_norm)
def rms_norm(b: LoweringBuilder, x: Value, shape: Sequence[Dim], weight: Value | None, eps: float | None) -> Any:
    if weight and weight.dtype != x.dtype:
        return NotImplemented
    epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return b.rms_norm(x, weight or b.full(x.shape[-len(shape) :], 1.0, x.dtype), epsilon=epsilon)


@lowers(aten.batch_norm)
def batch_norm(
    b: LoweringBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    if not mean or not variance:
        return NotImplemented
    if training:
        raise Unsupported("it is in training mode and updates its statistics; call .eval() before exporting")
    weight, bias = weight or b.full(mean.shape, 1.0, mean.dtype), bias or b.full(mean.shape, 0.0, mean.dtype)
    return b.batch_norm(x, weight, bias, mean, variance, epsilon=eps)
