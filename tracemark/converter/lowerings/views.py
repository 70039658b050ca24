"""Operators that rearrange a tensor and may share its memory.

Each is a chain of reshapes, transposes, slices, expands and gathers on its first argument. That is the form in which
`aliasing` can follow a write through it.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.ir import Dim, Shape, SymDim, Value, dims
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import with_axis_replaced

_TO_THE_END = 2**62


def _inferred(shape: Sequence[Dim], numel: Dim) -> Shape:
    known = dims.product(size for size in shape if size != -1)
    return tuple(numel // known if size == -1 else size for size in shape)


@lowers("aten.view.default", "aten.view_copy.default", "aten._unsafe_view")
@lowers("aten.reshape", "aten._reshape_copy", "prims.reshape")
def reshape(b: LoweringBuilder, x: Value, shape: Sequence[Dim]) -> Value:
    return b.reshape(x, _inferred(shape, x.type.numel))


@lowers("aten.view_as", "aten.reshape_as")
def reshape_as(b: LoweringBuilder, x: Value, other: Value) -> Value:
    return b.reshape(x, other.shape)


@lowers("aten.flatten.using_ints", "prims.collapse", "prims.collapse_view")
def flatten(b: LoweringBuilder, x: Value, start: int, end: int) -> Value:
    start, stop = axis_of(x, start), axis_of(x, end) + 1
    return b.reshape(x, (*x.shape[:start], dims.product(x.shape[start:stop]), *x.shape[stop:]))


@lowers("aten.unflatten.int")
def unflatten(b: LoweringBuilder, x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    return b.reshape(x, with_axis_replaced(x.shape, axis_of(x, dim), *_inferred(sizes, x.shape[dim])))


@lowers("prims.split_dim")
def split_dim(b: LoweringBuilder, x: Value, dim: int, outer: Dim) -> Value:
    return unflatten(b, x, dim, (outer, -1))


@lowers("aten.unsqueeze", "aten.unsqueeze_copy")
def unsqueeze(b: LoweringBuilder, x: Value, dim: int) -> Value:
    return b.unsqueeze(x, dim)


@lowers("aten.squeeze", "aten.squeeze_copy", "prims.squeeze")
def squeeze(b: LoweringBuilder, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    axes = range(x.rank) if dim is None else [axis_of(x, one) for one in ([dim] if isinstance(dim, int) else dim)]
    for axis, size in enumerate(x.shape):
        if axis in axes and isinstance(size, SymDim) and not dims.differ(size, 1):
            # Eager would drop the axis, and a graph's ranks are fixed.
            b.assume(size, "!=", 1)
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@lowers("aten.permute", "aten.permute_copy", "prims.transpose")
def permute(b: LoweringBuilder, x: Value, order: Sequence[int]) -> Value:
    return b.transpose(x, [axis_of(x, dim) for dim in order])


@lowers("aten.transpose.int", "aten.swapaxes", "aten.swapdims", "aten.transpose_copy")
def transpose(b: LoweringBuilder, x: Value, first: int, second: int) -> Value:
    return b.swap_axes(x, first, second) if x.rank else x


@lowers("aten.t", "aten.t_copy", "aten.numpy_T")
def reverse_axes(b: LoweringBuilder, x: Value) -> Value:
    return b.transpose(x, reversed(range(x.rank)))


@lowers("aten.expand", "aten.expand_copy", "aten.broadcast_to")
def expand(b: LoweringBuilder, x: Value, shape: Sequence[Dim], *, implicit: bool = False) -> Value:
    return b.expand(x, [x.shape[axis - len(shape)] if size == -1 else size for axis, size in enumerate(shape)])


@lowers("aten.expand_as")
def expand_as(b: LoweringBuilder, x: Value, other: Value) -> Value:
    return b.expand(x, other.shape)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(b: LoweringBuilder, x: Value, shape: Sequence[Dim], axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return b.expand(b.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _from_start(index: Dim, size: Dim) -> Dim:
    if dims.at_most(0, index):
        return index
    if dims.at_most(index, -1):
        return index + size
    # `x[-n:]` means all of `x` when n is 0, so a size's sign is decided at run time rather than assumed.
    return index - size * dims.maximum(dims.minimum(index, 0), -1)


def _clamped(b: LoweringBuilder, position: Dim, lower: Dim, upper: Dim) -> Dim:
    if not b.assumes_at_most(lower, position):
        position = dims.maximum(position, lower)
    return position if b.assumes_at_most(position, upper) else dims.minimum(position, upper)


@lowers("aten.slice.Tensor", "aten.slice_copy")
def slice_(b: LoweringBuilder, x: Value, dim: int, start: Dim | None, stop: Dim | None, step: Dim) -> Value:
    size = x.shape[dim]

    def position(index: Dim | None, default: Dim, lower: Dim) -> Dim:
        if index is None:
            return default
        if isinstance(index, int) and abs(index) >= _TO_THE_END:
            return size if index > 0 else lower
        is_negative = isinstance(index, SymDim) and not dims.at_most(0, index) and b.assumes_at_most(index, -1)
        is_positive = not is_negative and b.assumes_at_most(0, index)
        return _clamped(
            b, index if is_positive else index + size if is_negative else _from_start(index, size), lower, size
        )

    first = position(start, 0, 0)
    last = position(stop, size, first)
    if isinstance(step, SymDim):
        positions = b.add(b.mul(b.iota(dims.ceil_divide(last - first, step)), step), first)
        return b.build("gather", x, positions, axis=axis_of(x, dim)).result
    return b.slice(x, dim, first, last, step)


@lowers("aten.narrow.default", "aten.narrow_copy")
def narrow(b: LoweringBuilder, x: Value, dim: int, start: Dim, length: Dim) -> Value:
    start = _from_start(start, x.shape[dim])
    b.ensure_at_most(0, start)
    b.ensure_at_most(0, length)
    b.ensure_at_most(start + length, x.shape[dim])
    return b.slice(x, dim, start, start + length)


@lowers("aten.select.int", "aten.select_copy")
def select(b: LoweringBuilder, x: Value, dim: int, index: Dim) -> Value:
    return b.select(x, dim, index)


@lowers("aten.diagonal.default", "aten.diagonal_copy")
def diagonal(b: LoweringBuilder, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [axis_of(x, first), axis_of(x, second)]
    matrices = b.transpose(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    *batch, rows, columns = matrices.shape
    top, left = max(-offset, 0), max(offset, 0)
    length = dims.maximum(dims.minimum(rows - top, columns - left), 0)
    positions = b.add(b.mul(b.iota(length), columns + 1), top * columns + left)
    return b.build("gather", b.reshape(matrices, (*batch, rows * columns)), positions, axis=len(batch)).result


@lowers("aten.unfold", "aten.unfold_copy")
def unfold(b: LoweringBuilder, x: Value, dim: int, width: Dim, step: Dim) -> Value:
    if not x.rank:
        return b.slice(b.flatten(x), 0, 0, width)
    axis = axis_of(x, dim)
    b.ensure_at_most(width, x.shape[axis])
    count = (x.shape[axis] - width) // step + 1
    if width == step:
        windows = b.reshape(b.slice(x, axis, 0, count * width), with_axis_replaced(x.shape, axis, count, width))
    else:
        windows = b.gather(x, b.add(b.mul(b.iota(count, 0, 2), step), b.iota(width)), axis=axis)
    return b.move_axis(windows, axis + 1, -1)


@lowers("aten.split_with_sizes", "aten.split_with_sizes_copy", "aten.split.sizes", "aten.unsafe_split_with_sizes")
def split_with_sizes(b: LoweringBuilder, x: Value, sizes: Sequence[Dim], dim: int) -> list[Value]:
    for size in sizes:
        b.ensure_at_most(0, size)
    return _pieces(b, x, sizes, dim)


def _pieces(b: LoweringBuilder, x: Value, sizes: Sequence[Dim], dim: int) -> list[Value]:
    edges: list[Dim] = list(accumulate(sizes, initial=0))
    return [b.slice(x, dim, start, stop) for start, stop in pairwise(edges)]


def _exported_count(b: LoweringBuilder, count: Dim) -> int:
    """Return the example's number of pieces. A graph fixes that number, so sizes that give another fail the run."""
    example = dims.example(count)
    if example is None:
        raise Unsupported("the number of pieces depends on the data")
    if count != example:
        b.check_sizes(count, "==", example)
    return example


@lowers("aten.split.Tensor", "aten.split_copy", "aten.unsafe_split")
def split(b: LoweringBuilder, x: Value, length: Dim, dim: int) -> list[Value]:
    size = x.shape[dim]
    whole = 0 if size == 0 else _exported_count(b, dims.ceil_divide(size, length)) - 1
    return _pieces(b, x, [length] * whole + [size - length * whole], dim)


@lowers("aten.chunk", "aten.unsafe_chunk")
def chunk(b: LoweringBuilder, x: Value, chunks: int, dim: int) -> list[Value]:
    size = x.shape[dim]
    if (length := dims.exact_quotient(size, chunks)) is not None:
        return _pieces(b, x, [length] * chunks, dim)
    return split(b, x, dims.ceil_divide(size, chunks), dim)


@lowers("aten.tensor_split.sections")
def split_evenly(b: LoweringBuilder, x: Value, sections: Dim, dim: int) -> list[Value]:
    count, size = _exported_count(b, sections), x.shape[dim]
    return _pieces(b, x, [dims.ceil_divide(size - index, count) for index in range(count)], dim)


@lowers("aten.tensor_split.indices")
def split_at(b: LoweringBuilder, x: Value, edges: Sequence[Dim], dim: int) -> list[Value]:
    return [slice_(b, x, dim, start, stop, 1) for start, stop in pairwise([None, *edges, None])]


@lowers("aten.unbind.int", "aten.unbind_copy")
def unbind(b: LoweringBuilder, x: Value, dim: int) -> list[Value]:
    return [b.select(x, dim, index) for index in range(_exported_count(b, x.shape[dim]))]
