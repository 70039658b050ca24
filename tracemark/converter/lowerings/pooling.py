"""Average and max pooling, with fixed, adaptive or fractional windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.checks import checked_indices
from tracemark.converter.lowerings.windows import Sizes, all_static, has_layer_kernels, per_axis
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.products import window_count
from tracemark.ir.types import with_axis_replaced
from tracemark.ir.windows import Windows, aligned, without_axis

# Average pooling, and the layout of the windows that every kind of pooling shares.


@dataclass(frozen=True, slots=True)
class Slide:
    """A window sliding along one axis."""

    size: Dim
    kernel: Dim
    stride: Dim
    padding: Dim = 0
    dilation: Dim = 1
    ceil_mode: bool = False

    @property
    def extent(self) -> Dim:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def after(self) -> Dim:
        """The padding at the far end. `ceil_mode` lets the last window overhang, unless it would start in padding."""
        if not self.ceil_mode:
            return self.padding
        most = dims.minimum(self.padding + self.stride, self.extent) - 1
        unused = (self.size + self.padding + most - self.extent) % self.stride
        return dims.maximum(most - unused, self.padding) if isinstance(unused, int) else most

    def starts(self, b: Builder) -> Value:
        count = window_count(self.size + self.padding + self.after, self.extent, self.stride)
        starts: Value = b.sub(b.mul(b.iota(count), self.stride), self.padding)
        return starts

    def windows(self, b: Builder) -> Windows:
        """Return the windows, without the positions that fall in padding."""
        starts = self.starts(b)
        first_inside = b.maximum(starts, b.remainder(starts, self.dilation))
        return Windows(first_inside, b.minimum(b.add(starts, self.extent), self.size), self.kernel, self.dilation)


def slides_of(
    x: Value, count: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[Slide]:
    settings = (per_axis(one, count) for one in (kernel, stride or kernel, padding, dilation))
    return list(map(partial(Slide, ceil_mode=ceil_mode), x.shape[-count:], *settings))


def even_slides(x: Value, counts: Sizes) -> list[Slide] | None:
    """Return the slides of adaptive pooling to `counts`, or None if its windows do not tile the last axes evenly."""
    sizes = x.shape[-len(counts) :]
    widths = [width for width in map(dims.exact_quotient, sizes, counts) if isinstance(width, int)]
    return list(map(Slide, sizes, widths, widths)) if len(widths) == len(counts) else None


def adaptive_windows(b: Builder, x: Value, counts: Sizes) -> list[Windows]:
    """Return the windows of adaptive pooling to `counts`, for each of the last axes."""

    def windows(size: Dim, count: Dim) -> Windows:
        scaled, parts = b.mul(b.iota(count), size), dims.maximum(count, 1)
        width = dims.minimum(dims.ceil_divide(size, parts) + 1, size)
        return Windows(b.div(scaled, parts), b.div(b.add(scaled, size + parts - 1), parts), width)

    return list(map(windows, x.shape[-len(counts) :], counts))


def has_pool_kernel(x: Value, slides: Sequence[Slide]) -> bool:
    return has_layer_kernels(x.dtype) and all(
        one.dilation == 1 and all_static([one.kernel, one.stride, one.padding]) for one in slides
    )


def pool(b: Builder, kind: str, x: Value, slides: Sequence[Slide], **attributes: bool) -> Value:
    """Build the IR's pooling op of this kind, for slides that `has_pool_kernel` accepts."""
    kernel, strides, before, after = zip(*((s.kernel, s.stride, s.padding, s.after) for s in slides), strict=True)
    batched = b.with_rank(x, len(slides) + 2)
    pooled = getattr(b, kind)(batched, kernel=kernel, strides=strides, before=before, after=after, **attributes)
    return b.reshape(pooled, pooled.shape[-x.rank :])


def _window_sums(b: Builder, x: Value, windows: Sequence[Windows]) -> Value:
    for axis, one in enumerate(windows, x.rank - len(windows)):
        x = without_axis(b, b.reduce_sum(one.read(b, x, axis, 0), axes=(axis,)), axis)
    return x


def _volumes(b: Builder, x: Value, lengths: Sequence[Value]) -> Value:
    """Return how many elements each window has, from its length along each of the last axes."""
    volumes: Value = reduce(
        b.mul, (aligned(b, one, x, axis) for axis, one in enumerate(lengths, x.rank - len(lengths)))
    )
    return volumes


def _counted_lengths(b: Builder, slide: Slide, count_padding: bool) -> Value:
    """Return each window's length for the divisor. What `ceil_mode` adds beyond the padding is never counted."""
    starts, margin = slide.starts(b), slide.padding if count_padding else 0
    lengths: Value = b.sub(b.minimum(b.add(starts, slide.kernel), slide.size + margin), b.maximum(starts, -margin))
    return lengths


def _average(b: Builder, x: Value, slides: Sequence[Slide], count_padding: bool, divisor: int | None) -> Value:
    count_padding = count_padding and any(one.padding != 0 for one in slides)
    if has_pool_kernel(x, slides):
        if divisor is None and not (count_padding and any(one.after != one.padding for one in slides)):
            return pool(b, "avg_pool", x, slides, count_padding=count_padding)
        means = pool(b, "avg_pool", widened(b, x), slides, count_padding=True)
        sums = b.mul(means, dims.product(one.kernel for one in slides))
    else:
        sums = _window_sums(b, widened(b, x), [one.windows(b) for one in slides])
    counts = divisor or _volumes(b, x, [_counted_lengths(b, one, count_padding) for one in slides])
    return b.cast(b.div(sums, b.tensor(counts, sums.dtype)), x.dtype)


def _avg_pool(
    count: int,
    b: LoweringBuilder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    slides = slides_of(x, count, kernel, stride, padding, [1], ceil_mode)
    b.ensure_at_most(1, x.shape[-count - 1])
    for one in slides:
        # ONNX Runtime gives an empty result where eager raises.
        b.ensure_at_most(dims.maximum(one.extent - one.padding - one.after, 1), one.size)
    return _average(b, x, slides, count_padding, divisor)


def _adaptive_avg_pool(count: int, b: LoweringBuilder, x: Value, output_size: Sizes) -> Value:
    counts = per_axis(output_size, count)
    if all(one == 1 for one in counts):
        return b.build("reduce_mean", x, axes=range(x.rank - count, x.rank)).result
    for size in x.shape[-count:]:
        b.ensure_at_most(1, size)
    if slides := even_slides(x, counts):
        return _average(b, x, slides, count_padding=False, divisor=None)
    windows = adaptive_windows(b, x, counts)
    sums = _window_sums(b, widened(b, x), windows)
    volumes = _volumes(b, x, [b.sub(one.stop, one.start) for one in windows])
    return b.cast(b.div(sums, b.cast(volumes, sums.dtype)), x.dtype)


for _count in (1, 2, 3):
    lowers(f"aten.avg_pool{_count}d")(partial(_avg_pool, _count))
    lowers(f"aten.adaptive_avg_pool{_count}d")(partial(_adaptive_avg_pool, _count))
for _count in (2, 3):
    lowers(f"aten._adaptive_avg_pool{_count}d")(partial(_adaptive_avg_pool, _count))


# Max pooling and unpooling. An index counts the elements of one channel in row-major order.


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
