"""Slices and other views whose bounds are dynamic sizes, or are read from tensors."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.creation import from_numbers
from tracemark.converter.capture.substitutes.dynamic_numbers import Size, holds, is_dynamic, read, take
from tracemark.converter.capture.substitutes.table import substitutes
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import is_from_data
from tracemark.converter.fx.schemas import aten
from tracemark.converter.fx.torch_private import check, statically_known_true


def _is_position(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.ndim == 0 and item.dtype not in (torch.bool, torch.uint8) and not item.is_floating_point()
    return isinstance(item, int | torch.SymInt) and not isinstance(item, bool)


def _would_be_fixed(item: Any) -> bool:
    """Return whether torch's own indexing needs the value of a number in this item of an index."""
    if isinstance(item, slice):
        return any(isinstance(one, Tensor) or is_from_data(one) for one in (item.start, item.stop, item.step))
    if isinstance(item, list):
        return holds(item, SYMBOLIC)
    return _is_position(item) and (isinstance(item, Tensor) or is_from_data(item))


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


def _narrowed(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Apply the positions and slices of an index. Return that view and the rest of the index, if torch needs help."""
    items = index if isinstance(index, tuple) else (index,)
    if not any(map(_would_be_fixed, items)):
        return None
    axis, unnamed, rest = 0, x.ndim - sum(map(_axes_taken, items)), []
    for item in items:
        if _is_position(item):
            x = x.select(axis, read(item))
            continue
        if isinstance(item, slice) and any(one is not None for one in (item.start, item.stop, item.step)):
            step = 1 if item.step is None else read(item.step)
            check(step > 0)
            x, item = aten.slice.Tensor(x, axis, read(item.start), read(item.stop), step), slice(None)
        elif isinstance(item, list) and holds(item, SYMBOLIC):
            item = from_numbers(item)
        rest.append(item)
        axis += unnamed if item is Ellipsis else _axes_taken(item)
    is_whole = all(item is Ellipsis or isinstance(item, slice) for item in rest)
    return x, () if is_whole else tuple(rest)


@substitutes(Tensor.__getitem__)
def get_item(x: Tensor, index: Any) -> Any:
    if not (found := _narrowed(x, index)):
        return NotImplemented
    view, rest = found
    return view[rest] if rest else view


@substitutes(Tensor.__setitem__)
def set_item(x: Tensor, index: Any, value: Any) -> Any:
    if not (found := _narrowed(x, index)):
        return NotImplemented
    view, rest = found
    view[rest or ...] = value
    return None


@substitutes(torch.narrow, Tensor.narrow)
def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    return input.narrow(dim, read(start), read(length)) if isinstance(start, Tensor) else NotImplemented


@substitutes(torch.tensor_split, Tensor.tensor_split)
def tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **other_forms: Any) -> Any:
    if other_forms or not (type(sections) is int and sections > 0 and input.ndim and is_from_data(input.shape[dim])):
        return NotImplemented
    shortest, longer = input.shape[dim] // sections, input.shape[dim] % sections
    ends = (index * shortest + torch.sym_min(longer, index) for index in range(sections + 1))
    return tuple(aten.slice.Tensor(input, dim, start, end) for start, end in pairwise(ends))


@substitutes(Tensor.unfold)
def unfold(x: Tensor, dimension: int, size: Size, step: Size) -> Any:
    if not is_dynamic(size, step) or not x.ndim:
        return NotImplemented
    axis, size, step = dimension % x.ndim, read(size), read(step)
    check(step >= 1)
    check(size <= x.shape[axis])
    if statically_known_true(size == step):
        # Windows that tile the axis stay a view, which a model may write through.
        count = x.shape[axis] // size
        return x.narrow(axis, 0, count * size).unflatten(axis, (count, size)).movedim(axis + 1, -1)
    starts = torch.arange((x.shape[axis] - size) // step + 1, device=x.device) * step
    return take(x, axis, starts[:, None] + torch.arange(size, device=x.device)).movedim(axis + 1, -1)


@substitutes(torch.take_along_dim, Tensor.take_along_dim)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **options: Any) -> Any:
    if dim is None or options or not is_dynamic(input.shape, indices.shape):
        return NotImplemented
    axis = dim % input.ndim
    others = list(torch.broadcast_shapes(*(one.shape[:axis] + one.shape[axis + 1 :] for one in (input, indices))))
    input, indices = (one.expand(*others[:axis], -1, *others[axis:]) for one in (input, indices))
    return input.gather(axis, torch.where(indices < 0, indices + input.shape[axis], indices))
