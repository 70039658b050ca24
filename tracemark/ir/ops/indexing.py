"""Gathers and scatters, with ONNX's meaning. Indices are int64, and a negative one counts from the end."""

import math

import torch
from torch import Tensor

from tracemark.ir import dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Value
from tracemark.ir.integer_bounds import integer_bounds
from tracemark.ir.types import TensorType, check, check_axis, common_dtype, shapes_differ, with_axis_replaced

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _check_indices(indices: TensorType) -> None:
    check(indices.dtype == torch.int64, "the indices are not int64")


def _from_start(indices: Tensor, size: int) -> Tensor:
    if indices.numel() and not (-size <= indices.min() and indices.max() < size):
        raise IndexError(f"an index is out of range for an axis of size {size}")
    return torch.where(indices < 0, indices + size, indices)


def _flat_rows(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` with its indexed axes merged into one, and the row that each index tuple names."""
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for axis in range(depth):
        rows = rows * x.shape[axis] + _from_start(indices[..., axis], x.shape[axis])
    return x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:])), rows.reshape(-1)


@define("check_indices", elementwise=True)
class CheckIndices:
    """Gives back indices that a gather or a scatter will use on an axis of that size, and fails if one is outside it.

    A negative index is outside, unless `from_end` is set.
    """

    @staticmethod
    def infer(indices: TensorType, *, size: Dim, from_end: bool) -> TensorType:
        _check_indices(indices)
        return indices

    @staticmethod
    def decompose(b: Builder, indices: Value, *, size: Dim, from_end: bool) -> Value:
        """Check only the sign, since the gather or scatter fails by itself beyond either end."""
        if not from_end:
            require_indices(b, indices, 0, size, above=False)
        return indices


def require_indices(b: Builder, indices: Value, first: Dim, size: Dim, *, above: bool = True) -> None:
    """Have a run fail if an index is below `first`, or, with `above`, beyond `size`. What is proved is not checked."""
    (low, high), message = integer_bounds(indices), f"expected indices from {first} to {size - 1}"

    def extreme(kind: str) -> Value:
        axes = tuple(range(indices.rank))
        return b.reshape(b.build(kind, indices, axes=axes).result, ()) if axes else indices

    if not dims.at_most(first, low):
        b.require(b.less_equal(first, extreme("reduce_min")), message=message)
    if above and not dims.at_most(high, size - 1):
        b.require(b.less(extreme("reduce_max"), size), message=message)


@define("gather")
class Gather:
    """Replaces one axis with the axes of `indices`."""

    @staticmethod
    def infer(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
        check_axis(x, axis)
        _check_indices(indices)
        return x.with_shape(with_axis_replaced(x.shape, axis, *indices.shape))

    @staticmethod
    def evaluate(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
        picked = x.index_select(axis, _from_start(indices.reshape(-1), x.shape[axis]))
        return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@define("gather_elements")
class GatherElements:
    @staticmethod
    def infer(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
        check_axis(x, axis)
        _check_indices(indices)
        check(indices.rank == x.rank, "the ranks differ")
        return x.with_shape(indices.shape)

    @staticmethod
    def evaluate(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
        return x.gather(axis, _from_start(indices, x.shape[axis]))


@define("gather_nd")
class GatherND:
    """Picks slices of `x`. The last axis of `indices` holds positions on the leading axes of `x`."""

    @staticmethod
    def infer(x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices)
        depth = indices.shape[-1]
        assert isinstance(depth, int)
        check(0 < depth <= x.rank, "the index tuples have the wrong length")
        return x.with_shape(indices.shape[:-1] + x.shape[depth:])

    @staticmethod
    def evaluate(x: Tensor, indices: Tensor) -> Tensor:
        table, rows = _flat_rows(x, indices)
        return table[rows].reshape(indices.shape[:-1] + x.shape[indices.shape[-1] :])


@define("scatter_elements")
class ScatterElements:
    @staticmethod
    def infer(x: TensorType, indices: TensorType, updates: TensorType, *, axis: int, reduction: str) -> TensorType:
        common_dtype(x, updates)
        check(not shapes_differ(GatherElements.infer(x, indices, axis=axis).shape, updates.shape), "the shapes differ")
        check(reduction == "none" or reduction in _REDUCTIONS, "the reduction is unknown")
        return x

    @staticmethod
    def evaluate(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
        indices = _from_start(indices, x.shape[axis])
        if reduction == "none":
            return x.scatter(axis, indices, updates)
        return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@define("scatter_nd")
class ScatterND:
    """Overwrites slices of `x`. It has no reduction, which would lose terms among ONNX Runtime's threads."""

    @staticmethod
    def infer(x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        check(not GatherND.infer(x, indices).conflicts_with(updates), "the updates do not fit the indices")
        return x

    @staticmethod
    def evaluate(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        table, rows = _flat_rows(x, indices)
        return table.index_copy(0, rows, updates.reshape(len(rows), table.shape[1])).reshape(x.shape)


def scatter_slices(b: Builder, x: Value, axis: int, indices: Value, updates: Value, reduction: str = "none") -> Value:
    """Write `updates` where `gather` would read with these indices. It has the shape that `gather` would give."""
    count = indices.type.numel
    updates = b.reshape(updates, with_axis_replaced(x.shape, axis, count))
    if updates.type.numel == 0:
        return x
    if axis == 0 and reduction == "none":
        return b.build("scatter_nd", x, b.reshape(indices, (count, 1)), updates).result
    indices = b.expand(b.reshape(indices, with_axis_replaced((1,) * x.rank, axis, count)), updates.shape)
    return b.build("scatter_elements", x, indices, updates, axis=axis, reduction=reduction).result


@define("nonzero")
class Nonzero:
    """The positions of the true elements, one row an axis."""

    @staticmethod
    def infer(x: TensorType, *, binds: tuple[Dim]) -> TensorType:
        check(x.dtype == torch.bool and x.rank > 0, "it takes a bool tensor with at least one axis")
        return TensorType(torch.int64, (x.rank, *binds))

    @staticmethod
    def evaluate(x: Tensor) -> Tensor:
        return x.nonzero().T
