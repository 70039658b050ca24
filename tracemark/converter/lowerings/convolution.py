"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.ir import Value


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """torch lets one number stand for every spatial axis."""
    return list(values) * count if len(values) == 1 else list(values)


@lowers(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def conv(
    b: LoweringBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Value:
    strides, pads, dilations = (per_axis(values, weight.rank - 2) for values in (stride, padding, dilation))
    batched = b.with_rank(x, weight.rank)
    result = b.conv(batched, weight, bias, strides=strides, before=pads, after=pads, dilations=dilations, groups=groups)
    return b.reshape(result, result.shape[-x.rank :])


@lowers(aten.convolution)
def convolution(
    b: LoweringBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    return NotImplemented if transposed else conv(b, x, weight, bias, stride, padding, dilation, groups)
