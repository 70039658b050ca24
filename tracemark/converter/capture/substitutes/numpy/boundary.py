"""The ways from tensors and dynamic sizes into NumPy, and back."""

from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.dynamic_numbers import holds
from tracemark.converter.capture.substitutes.numpy.values import (
    Array,
    StandIn,
    apply_ufunc,
    call,
    is_traced,
    stand_in,
    to_tensor,
    torch_dtype,
)
from tracemark.converter.capture.substitutes.slicing import get_item, set_item
from tracemark.converter.capture.substitutes.table import patches, refuse, substitutes
from tracemark.converter.capture.tracing.layouts import SYMBOLIC

_TAKE_SIZES = (
    "prod sum min max amin amax mean cumsum cumprod round around clip zeros ones empty full eye arange linspace "
    "tile repeat reshape broadcast_to pad roll"
)
"""The functions that a model gives sizes to. NumPy looks for stand-ins only where it expects an array."""


@substitutes(Tensor.numpy)
def to_numpy(tensor: Tensor, *, force: bool = False) -> Any:
    return stand_in(tensor.detach().resolve_conj())


@substitutes(Tensor.__array__)
def read_by_numpy(tensor: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    refuse("giving NumPy a tensor here cannot be converted. Call `.numpy()` on it first, or use torch's own function")


def _as_array(copies: bool | None, data: Any = None, dtype: Any = None, **options: Any) -> Any:
    if not is_traced(data) or dtype is object:
        return NotImplemented
    tensor = to_tensor(data)
    tensor = tensor.to(tensor.dtype if dtype is None else torch_dtype(dtype), copy=bool(options.get("copy", copies)))
    return stand_in(tensor[(None,) * (options.get("ndmin", 0) - tensor.ndim)])


patches(np, "array")(partial(_as_array, True))
patches(np, "asarray", "asanyarray")(partial(_as_array, False))


@patches(np, "ascontiguousarray")
def as_contiguous_array(a: Any, dtype: Any = None) -> Any:
    array = _as_array(False, a, dtype, ndmin=1)
    return array if array is NotImplemented else Array(array.tensor.contiguous())


def _with_sizes(function: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = holds((args, *kwargs.values()), (StandIn, *SYMBOLIC))
    return call(function, *args, **kwargs) if is_ours else NotImplemented


for _name in _TAKE_SIZES.split():
    patches(np, _name)(partial(_with_sizes, getattr(np, _name)))
for _kind in (torch.SymInt, torch.SymFloat):
    patches(_kind, "__array_ufunc__")(apply_ufunc)


@patches(torch, "from_numpy")
def from_numpy(array: Any) -> Any:
    # A tensor of its own, so that `unsqueeze_` leaves the array as it is.
    return array.tensor.detach() if isinstance(array, StandIn) else NotImplemented


def _as_tensor(
    copies: bool, data: Any = None, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> Any:
    if not holds(data, StandIn):
        return NotImplemented
    return to_tensor(data).detach().to(device=device, dtype=dtype, copy=bool(options.get("copy", copies)))


substitutes(torch.tensor)(partial(_as_tensor, True))
substitutes(torch.as_tensor, torch.asarray)(partial(_as_tensor, False))


@substitutes(Tensor.new_tensor)
def new_tensor(like: Tensor, data: Any, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    return _as_tensor(True, data, dtype or like.dtype, device or like.device)


def _with_tensors(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_with_tensors, index))
    return index.tensor if isinstance(index, Array) else index


@substitutes(Tensor.__getitem__)
def index_with_arrays(tensor: Tensor, index: Any) -> Any:
    if not holds(index, Array):
        return NotImplemented
    found = get_item(tensor, index := _with_tensors(index))
    return tensor[index] if found is NotImplemented else found


@substitutes(Tensor.__setitem__)
def assign_with_arrays(tensor: Tensor, index: Any, value: Any) -> Any:
    if not holds(index, Array):
        return NotImplemented
    if set_item(tensor, index := _with_tensors(index), value) is NotImplemented:
        tensor[index] = value
    return None
