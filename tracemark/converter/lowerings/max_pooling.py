"""Max pooling and unpooling. An index counts the elements of one channel in row-major order."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.checks import checked_indices
from tracemark.converter.lowerings.pooling import Slide, adaptive_windows, even_slides, has_pool_kernel, pool, slides_of
from tracemark.converter.lowerings.windows import Sizes, Windows, per_axis, without_axis
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.types import with_axis_replaced


def _winners(b: Builder, taps: Value, axis: int) -> Value:
    """Return the position of the maximum as eager picks it: the first of equal maxima, but the last of several NaNs."""
    first_peak: Value = b.argmax(taps, axis=axis)
    if not taps.dtype.is_floating_point:
        return first_peak
    last_nan = b.reduce_max(b.where(b.is_nan(taps), b.iota(taps.shape[axis], axis, taps.rank), -1), axes=(axis,))
    return b.build("where", b.less(last_nan, 0), first_peak, last_nan).result


def _search(b: Builder, x: Value, windows: Sequence[Windows]) -> tuple[Value, Value]:
    """Find each window's maximum and its index. Taking the axes from last to first breaks ties in row-major order."""
    first_axis = x.rank - len(windows)
    plane = x.shape[first_axis:]
    indices = b.expand(b.reshape(b.iota(dims.product(plane)), plane), x.shape)
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    for axis, one in reversed(list(enumerate(windows, first_axis))):
        candidates = one.read(b, x, axis, lowest), one.read(b, indices, axis, 0)
        winners = _winners(b, candidates[0], axis)
        x, indices = (without_axis(b, b.gather_elements(taps, winners, axis=axis), axis) for taps in candidates)
    return x, indices


def _slide_and_search(b: Builder, x: Value, slides: Sequence[Slide]) -> tuple[Value, Value]:
    """Return the maxima and their indices. If a kernel gives the maxima, the search stays only for read indices."""
    peaks, indices = _search(b, x, [one.windows(b) for one in slides])
    return pool(b, "max_pool", x, slides) if has_pool_kernel(x, slides) else peaks, indices


def _max_pool_with_indices(count: int, b: LoweringBuilder, x: Value, *settings: Any) -> tuple[Value, Value]:
    b.ensure_at_most(1, x.shape[-count - 1])
    return _slide_and_search(b, x, slides_of(x, count, *settings))


def _max_pool(count: int, b: LoweringBuilder, x: Value, *settings: Any) -> Value:
    return _max_pool_with_indices(count, b, x, *settings)[0]


def _adaptive_max_pool(count: int, b: LoweringBuilder, x: Value, output_size: Sizes) -> tuple[Value, Value]:
    counts = per_axis(output_size, count)
    for channels in x.shape[1:-count]:
        b.ensure_at_most(1, channels)
    slides = even_slides(x, counts)
    return _slide_and_search(b, x, slides) if slides else _search(b, x, adaptive_windows(b, x, counts))


for _count in (1, 2, 3):
    lowers(f"aten.max_pool{_count}d")(partial(_max_pool, _count))
    lowers(f"aten.max_pool{_count}d_with_indices")(partial(_max_pool_with_indices, _count))
    lowers(f"aten.adaptive_max_pool{_count}d")(partial(_adaptive_max_pool, _count))


def _fractional_starts(b: Builder, sample: Value, axis: int, last: Dim, count: Dim) -> Value:
    """Spread `count` starts from 0 to `last`, as evenly as whole numbers allow, with `sample` as their phase."""
    pitch = b.div(b.tensor(last, sample.dtype), dims.maximum(count - 1, 1))
    numbers = b.iota(count, axis, sample.rank)
    reached, skipped = b.mul(b.add(b.cast(numbers, sample.dtype), sample), pitch), b.mul(sample, pitch)
    starts = b.sub(b.cast(reached, torch.int64), b.cast(skipped, torch.int64))
    return b.build("where", b.less(numbers, count - 1), starts, last).result


def _fractional_max_pool(
    columns: Sequence[int], b: LoweringBuilder, x: Value, kernel: Sizes, output_size: Sizes, samples: Value
) -> list[Value]:
    """Pool at every position and pick among the results. `columns` says which sample belongs to each axis."""
    count = len(columns)
    results = list(_slide_and_search(b, x, slides_of(x, count, kernel, [1], [0], [1], ceil_mode=False)))
    leading = x.shape[:-count]
    # Eager takes samples for more than the batch, and ignores the rest.
    samples = b.slice(samples, 0, 0, dims.product(leading[:-1]))
    for axis, (column, size) in enumerate(zip(columns, per_axis(output_size, count), strict=True), len(leading)):
        shape = results[0].shape
        sample = b.reshape(b.select(samples, 2, column), leading + (1,) * count)
        starts = b.expand(
            _fractional_starts(b, sample, axis, shape[axis] - 1, size), with_axis_replaced(shape, axis, size)
        )
        results = [b.gather_elements(one, starts, axis=axis) for one in results]
    return results


lowers("aten.fractional_max_pool2d")(partial(_fractional_max_pool, (1, 0)))
lowers("aten.fractional_max_pool3d")(partial(_fractional_max_pool, (0, 1, 2)))


@lowers("aten.max_unpool2d", "aten.max_unpool3d")
def max_unpool(b: LoweringBuilder, x: Value, indices: Value, sizes: Sizes, *pool_settings: Sizes) -> Value:
    leading = x.shape[: -len(sizes)]
    rows = (*leading, dims.product(x.shape[-len(sizes) :]))
    zeros = b.full((*leading, dims.product(sizes)), 0, x.dtype)
    indices = checked_indices(b, indices, zeros.shape[-1])
    placed = b.scatter_elements(
        zeros, b.reshape(indices, rows), b.reshape(x, rows), axis=len(leading), reduction="none"
    )
    return b.reshape(placed, (*leading, *sizes))
