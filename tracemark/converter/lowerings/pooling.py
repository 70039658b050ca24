"""Pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.lowerings.convolution import per_axis
from tracemark.ir import Dim, Value


def _max_pool(
    count: int,
    b: LoweringBuilder,
    x: Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Any:
    if ceil_mode:
        return NotImplemented
    kernel, strides, pads, dilations = (per_axis(one, count) for one in (kernel, stride or kernel, padding, dilation))
    batched = b.with_rank(x, count + 2)
    pooled = b.max_pool(batched, kernel=kernel, strides=strides, before=pads, after=pads, dilations=dilations)
    return b.reshape(pooled, pooled.shape[-x.rank :])


for _count in (1, 2, 3):
    lowers(getattr(aten, f"max_pool{_count}d"))(partial(_max_pool, _count))


@lowers(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
def adaptive_avg_pool(b: LoweringBuilder, x: Value, sizes: Sequence[Dim]) -> Any:
    if any(size != 1 for size in sizes):
        return NotImplemented
    return b.reduce_mean(x, axes=range(x.rank - len(sizes), x.rank))
