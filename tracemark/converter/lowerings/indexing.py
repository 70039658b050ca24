"""Reading by index tensors and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor
from tracemark.converter.lowerings.checks import checked_indices, require_all
from tracemark.ir import Dim, Op, Shape, Value, dims
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import broadcast, with_axis_replaced


def is_mask(index: Value) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def as_positions(b: LoweringBuilder, index: Value) -> Value:
    return b.flatten(b.cast(index, torch.int64))


def _true_positions(b: LoweringBuilder, x: Value) -> Value:
    """Return the positions of the nonzero elements, with one row for each axis.

    They are built once for each mask, so that all that it selects shares a size, as it does in the export.
    """
    mask = b.cast(b.with_rank(x, 1), torch.bool)
    for user in mask.users:
        if isinstance(user, Op) and user.kind == "nonzero" and user.graph is b.graph:
            return user.result
    count = b.new_size(upper=dims.bounds(mask.type.numel)[1])
    return b.build("nonzero", mask, binds=(count,)).result


@dataclass(frozen=True, slots=True)
class Selection:
    """The index tensors of a subscript such as `x[:, rows, mask]`, with masks turned into positions."""

    axes: list[int]
    positions: list[Value]

    @classmethod
    def of(cls, b: LoweringBuilder, x: Value, indices: Sequence[Value | None]) -> Self:
        by_axis: list[Value | None] = []
        for index in indices:
            if index is None or not is_mask(index):
                by_axis.append(index and checked_indices(b, index, x.shape[len(by_axis)], from_end=True))
            elif index.rank:
                rows = _true_positions(b, index)
                by_axis += [b.select(rows, 0, axis) for axis in range(index.rank)]
            else:
                raise Unsupported("a 0-d mask is not supported as an index")
        given = {axis: one for axis, one in enumerate(by_axis) if one is not None}
        return cls(list(given), list(given.values()))

    @property
    def shape(self) -> Shape:
        return broadcast(*(one.shape for one in self.positions))

    def tuples(self, b: LoweringBuilder) -> Value:
        return b.concat([b.unsqueeze(b.expand(one, self.shape), -1) for one in self.positions], -1)

    def indexed_first(self, x: Value) -> list[int]:
        """Return the permutation that brings the indexed axes of `x` to the front."""
        return [*self.axes, *(axis for axis in range(x.rank) if axis not in self.axes)]

    def result_order(self, rank: int) -> list[int]:
        """Return the permutation that puts a result with the index's axes first into torch's order."""
        # Adjacent indexed axes are replaced where they stand; scattered ones move to the front.
        first = self.axes[0] if self.axes[-1] - self.axes[0] == len(self.axes) - 1 else 0
        own = len(self.shape)
        return [*range(own, own + first), *range(own), *range(own + first, rank)]


@lowers("aten.index.Tensor", "aten._unsafe_index")
def index(b: LoweringBuilder, x: Value, indices: Sequence[Value | None]) -> Any:
    selection = Selection.of(b, x, indices)
    if len(selection.axes) == 1:
        return b.gather(x, selection.positions[0], axis=selection.axes[0])
    picked = b.gather_nd(b.transpose(x, selection.indexed_first(x)), selection.tuples(b))
    return b.transpose(picked, selection.result_order(picked.rank))


def clamp_subscript(
    b: LoweringBuilder, x: Value, indices: Sequence[Value | None], *, keep_negative: bool
) -> list[Value | None]:
    """Move each index into the range of its axis, which starts at `-size` with `keep_negative`, and else at 0."""
    return [
        None if one is None else b.minimum(b.maximum(one, -size if keep_negative else 0), size - 1)
        for one, size in zip(indices, x.shape, strict=False)
    ]


@lowers("aten._unsafe_masked_index")
def masked_index(b: LoweringBuilder, x: Value, mask: Value, indices: Sequence[Value | None], fill: Scalar) -> Value:
    # Positions that the mask leaves out may be out of range.
    if 0 in x.shape:
        return b.expand(as_tensor(b, fill, x.dtype), index(b, x, indices).shape)
    picked = index(b, x, clamp_subscript(b, x, indices, keep_negative=False))
    return b.build("where", mask, picked, as_tensor(b, fill, x.dtype)).result


@lowers("aten.index_select.default")
def index_select(b: LoweringBuilder, x: Value, dim: int, indices: Value) -> Value:
    if not x.rank:
        require_all(b, b.equal(indices, 0), "expected the index 0")
        return x
    axis = axis_of(x, dim)
    return b.build("gather", x, b.flatten(checked_indices(b, indices, x.shape[axis])), axis=axis).result


@lowers("aten.take")
def take(b: LoweringBuilder, x: Value, indices: Value) -> Value:
    return b.build("gather", b.flatten(x), checked_indices(b, indices, x.type.numel, from_end=True), axis=0).result


@lowers("aten.gather.default")
def gather(b: LoweringBuilder, x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    return _gather_along(b, x, axis_of(x, dim), indices, from_end=False)


def _gather_along(b: LoweringBuilder, x: Value, axis: int, indices: Value, from_end: bool) -> Value:
    if indices.type.numel == 0:
        return b.full(indices.shape, 0, x.dtype)
    x = b.with_rank(x, 1)
    positions = b.with_rank(checked_indices(b, indices, x.shape[axis], from_end=from_end), 1)
    return b.reshape(b.gather_elements(x, positions, axis=axis), indices.shape)


@lowers("aten.take_along_dim")
def take_along_dim(b: LoweringBuilder, x: Value, indices: Value, dim: int | None) -> Value:
    if dim is None:
        return index_select(b, b.flatten(x), 0, indices)
    axis = axis_of(x, dim)
    others = broadcast(with_axis_replaced(x.shape, axis, 1), with_axis_replaced(indices.shape, axis, 1))
    x, indices = (b.expand(one, with_axis_replaced(others, axis, one.shape[axis])) for one in (x, indices))
    return _gather_along(b, x, axis, indices, from_end=True)


@lowers("aten.masked_select")
def masked_select(b: LoweringBuilder, x: Value, mask: Value) -> Any:
    shape = broadcast(x.shape, mask.shape)
    return index(b, b.flatten(b.expand(x, shape)), [b.flatten(b.expand(mask, shape))])


@lowers("aten.nonzero", "aten.argwhere")
def nonzero(b: LoweringBuilder, x: Value) -> Value:
    return b.slice(b.swap_axes(_true_positions(b, x), 0, 1), 1, 0, x.rank)


@lowers("aten.nonzero_numpy")
def nonzero_by_axis(b: LoweringBuilder, x: Value) -> list[Value]:
    rows = _true_positions(b, x)
    return [b.select(rows, 0, axis) for axis in range(max(x.rank, 1))]


@lowers("aten.nonzero_static")
def nonzero_static(b: LoweringBuilder, x: Value, *, size: Dim, fill_value: int) -> Value:
    filler = b.full((size, x.rank), fill_value, torch.int64)
    return b.slice(b.concat([nonzero(b, x), filler], 0), 0, 0, size) if x.rank else filler
