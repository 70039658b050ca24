"""Stand-ins for Python's sequences, for when their length is a dynamic size or depends on the data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

from tracemark.converter.capture.tracing.numbers import settled
from tracemark.converter.capture.tracing.tracer import current_tracer


@dataclass(frozen=True, slots=True)
class Steps:
    """What a `range`, a `zip` or the like yields. Used in any other way than by a kept loop, it fixes its length."""

    length: Any
    item: Callable[[Any], Any]

    def without_first(self) -> "Steps":
        return Steps(torch.sym_max(self.length - 1, 0), lambda position: self.item(position + 1))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.length))

    def __len__(self) -> int:
        return int(self.length)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """An item of a list that stands for many: the slices of a tensor along its first axis.

    If the many differ in the length of one axis, the tensor is instead all of them `joined_along` that axis.
    """

    tensor: Tensor
    joined_along: int | None = None

    @staticmethod
    def interleaved(stacks: Sequence[Tensor]) -> "Rows":
        """Return the rows of a loop that appended one row of each stack in every step."""
        return Rows(
            stacks[0] if len(stacks) == 1 else _standing_for(torch.stack(list(stacks), 1).flatten(0, 1), stacks)
        )

    @property
    def stacked(self) -> Tensor:
        if self.joined_along is not None:
            raise TypeError(
                f"a list of tensors of unequal lengths can only be concatenated along axis {self.joined_along}"
            )
        return self.tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.stack:
            return _stack(*args, **(kwargs or {}))
        if func in (torch.cat, torch.concat, torch.concatenate):
            return _cat(*args, **(kwargs or {}))
        raise TypeError(f"{func.__name__} cannot take a list of dynamic length; call torch.stack on the list first")


class TensorList(list[Any]):
    """A list of tensors that a kept loop has appended to. It can grow, be indexed, be stacked and be concatenated."""

    @property
    def length(self) -> Any:
        return sum(one.stacked.shape[0] if isinstance(one, Rows) else 1 for one in super().__iter__())

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __iter__(self) -> Iterator[Any]:
        return (row for one in super().__iter__() for row in (one.stacked.unbind() if isinstance(one, Rows) else [one]))

    def __reversed__(self) -> Iterator[Any]:
        yield from self[::-1]

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return _items(self)[index]
        if index == slice(None, None, -1):
            parts = reversed(list(super().__iter__()))
            return TensorList(
                Rows(_standing_for(one.stacked.flip(0), [one.stacked])) if isinstance(one, Rows) else one
                for one in parts
            )
        return TensorList([Rows(_items(self)[index])])

    def __add__(self, other: list[Any]) -> "TensorList":
        return TensorList(list.__add__(self, other))

    def __radd__(self, other: list[Any]) -> "TensorList":
        return TensorList(list.__add__(other, self))

    def copy(self) -> "TensorList":
        return self + []  # noqa: RUF005

    def reverse(self) -> None:
        list.__init__(self, list.copy(self[::-1]))

    def insert(self, index: SupportsIndex, item: Any) -> None:
        super().insert(0, item) if index == 0 else self._unsupported()

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a list of dynamic length can only grow, be indexed, be stacked and be concatenated")

    pop = remove = sort = index = count = __setitem__ = __delitem__ = __mul__ = __rmul__ = _unsupported


def steps_of(iterable: Any) -> Steps | None:
    """Return the steps of a loop over something, if their number is symbolic."""
    if isinstance(iterable, TensorList):
        iterable = _items(iterable)
    if isinstance(iterable, Tensor) and iterable.ndim:
        iterable = Steps(iterable.shape[0], iterable.__getitem__)
    return iterable if isinstance(iterable, Steps) and isinstance(settled(iterable.length), torch.SymInt) else None


def _parts(tensors: Sequence[Any]) -> list[Any]:
    return list.copy(tensors) if isinstance(tensors, list) else list(tensors)


def _stacks(tensors: Sequence[Any]) -> list[Tensor]:
    return [one.stacked if isinstance(one, Rows) else one.unsqueeze(0) for one in _parts(tensors)]


def _items(tensors: TensorList) -> Tensor:
    """Return a tensor whose slices are the items of a list, so that a write to one is not lost."""
    parts = _stacks(tensors)
    return parts[0] if len(parts) == 1 else _standing_for(torch.cat(parts), parts)


def _standing_for(copy: Tensor, originals: Sequence[Tensor]) -> Tensor:
    tracer = current_tracer()
    return tracer.sharing.derived(copy, map(tracer.fakes.twin, originals)) if tracer else copy


def _stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    return torch.cat(_stacks(tensors)).movedim(0, dim).contiguous()


def _cat(tensors: Sequence[Any], dim: int = 0, axis: int | None = None) -> Tensor:
    dim = dim if axis is None else axis

    def joined(rows: Rows) -> Tensor:
        if rows.joined_along == dim % rows.tensor.ndim:
            return rows.tensor
        position = dim % (rows.stacked.ndim - 1)
        return rows.stacked.movedim(0, position).flatten(position, position + 1)

    return torch.cat([joined(one) if isinstance(one, Rows) else one for one in _parts(tensors)], dim)
