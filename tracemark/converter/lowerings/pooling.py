"""Average pooling, and the layout of the windows that every kind of pooling shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.windows import (
    Sizes,
    Windows,
    aligned,
    all_static,
    has_layer_kernels,
    per_axis,
    without_axis,
)
from tracemark.ir import Builder, Dim, Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.convolution import window_count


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
