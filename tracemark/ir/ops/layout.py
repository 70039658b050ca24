"""Primitives that move elements without computing."""

import torch
from torch import Tensor

from tracemark.ir import dims
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.types import Shape, TensorType, broadcast, check, check_axis, common_dtype, shapes_differ


@define("reshape")
class Reshape:
    @staticmethod
    def infer(x: TensorType, *, shape: Shape) -> TensorType:
        check(not dims.differ(x.numel, dims.product(shape)), "the number of elements changes")
        return x.with_shape(shape)

    @staticmethod
    def evaluate(x: Tensor, *, shape: tuple[int, ...]) -> Tensor:
        return x.reshape(shape)


@define("transpose")
class Transpose:
    @staticmethod
    def infer(x: TensorType, *, perm: tuple[int, ...]) -> TensorType:
        check(sorted(perm) == list(range(x.rank)), "it is not a permutation of the axes")
        return x.with_shape([x.shape[axis] for axis in perm])

    @staticmethod
    def evaluate(x: Tensor, *, perm: tuple[int, ...]) -> Tensor:
        return x.permute(perm)


@define("expand")
class Expand:
    @staticmethod
    def infer(x: TensorType, *, shape: Shape) -> TensorType:
        check(not shapes_differ(broadcast(shape, x.shape), shape), "the operand does not broadcast to the shape")
        return x.with_shape(shape)

    @staticmethod
    def evaluate(x: Tensor, *, shape: tuple[int, ...]) -> Tensor:
        return x.expand(shape)


@define("concat")
class Concat:
    @staticmethod
    def infer(*parts: TensorType, axis: int) -> TensorType:
        common_dtype(*parts)
        for part in parts:
            check_axis(part, axis)
            check(not part.with_axis(axis, 0).conflicts_with(parts[0].with_axis(axis, 0)), "the other axes differ")
        return parts[0].with_axis(axis, sum((part.shape[axis] for part in parts), start=0))

    @staticmethod
    def evaluate(*parts: Tensor, axis: int) -> Tensor:
        return torch.cat(parts, axis)


@define("slice")
class Slice:
    """Slices one axis, with `0 <= start <= stop <= size`. The importer does the clamping and negative positions."""

    @staticmethod
    def infer(x: TensorType, *, axis: int, start: Dim, stop: Dim, step: int) -> TensorType:
        check_axis(x, axis)
        check(step > 0, "the step is not positive")
        for low, high in ((0, start), (start, stop), (stop, x.shape[axis])):
            check(not dims.at_most(high + 1, low), "the bounds are out of order")
        return x.with_axis(axis, dims.ceil_divide(stop - start, step))

    @staticmethod
    def evaluate(x: Tensor, *, axis: int, start: int, stop: int, step: int) -> Tensor:
        return x[(slice(None),) * axis + (slice(start, stop, step),)]


@define("flip")
class Flip:
    @staticmethod
    def infer(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        for axis in axes:
            check_axis(x, axis)
        return x

    @staticmethod
    def evaluate(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        return x.flip(axes)


def _padded(x: TensorType, before: Shape, after: Shape) -> TensorType:
    check(len(before) == len(after) == x.rank, "it takes two amounts an axis")
    return x.with_shape(first + size + last for first, size, last in zip(before, x.shape, after, strict=True))


@define("pad")
class Pad:
    """Adds `before` and `after` copies of a 0-d `fill` on each axis. The amounts are never negative."""

    @staticmethod
    def infer(x: TensorType, fill: TensorType, *, before: Shape, after: Shape) -> TensorType:
        common_dtype(x, fill)
        check(fill.rank == 0, "the fill is not 0-d")
        return _padded(x, before, after)

    @staticmethod
    def evaluate(x: Tensor, fill: Tensor, *, before: tuple[int, ...], after: tuple[int, ...]) -> Tensor:
        padded = fill.expand([sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]).clone()
        padded[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
        return padded


@define("border_pad")
class BorderPad:
    """Like `pad`, but mirrors each axis about its ends ("reflect") or repeats them ("replicate")."""

    @staticmethod
    def infer(x: TensorType, *, mode: str, before: Shape, after: Shape) -> TensorType:
        check(mode in ("reflect", "replicate"), "the mode is unknown")
        return _padded(x, before, after)

    @staticmethod
    def evaluate(x: Tensor, *, mode: str, before: tuple[int, ...], after: tuple[int, ...]) -> Tensor:
        for axis, (first, size, last) in enumerate(zip(before, x.shape, after, strict=True)):
            positions, end = torch.arange(-first, size + last), size - 1
            sources = end - (end - positions.abs()).abs() if mode == "reflect" else positions.clamp(0, end)
            x = x.index_select(axis, sources)
        return x
