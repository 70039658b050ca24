"""Converts between torch's tensors and the arrays of an artifact, which hold complex numbers as pairs of reals."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from tracemark.ir.constants import holds_data
from tracemark.ir.types import dtype_name
from tracemark.support.arrays import Array

_BITS = {1: torch.uint8, 2: torch.int16}


def to_array(value: Any) -> Array:
    """Convert a tensor or a number to an array, which shares the tensor's memory where it can."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if foreign := getattr(ml_dtypes, dtype_name(tensor.dtype), None):
        array: Array = tensor.view(_BITS[tensor.itemsize]).numpy().view(foreign)
        return array
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy()


def to_tensor(array: Array, like: torch.Tensor | None = None) -> torch.Tensor:
    """Copy an array into a tensor, with the dtype and device of `like` if that is given."""
    dtype = getattr(torch, array.dtype.name)
    is_native = array.dtype.type.__module__ == np.__name__
    tensor = torch.from_numpy(np.array(array, array.dtype.name if is_native else np.float32, order="C")).to(dtype)
    if not array.size:
        # NumPy gives an empty array strides of 0, which some views refuse.
        tensor = tensor.new_empty(array.shape)
    if like is None:
        return tensor
    if like.is_complex() and not tensor.is_complex():
        tensor = torch.view_as_complex(tensor.to(like.dtype.to_real()))
    return tensor.to(like.device, like.dtype)


def is_number_list(given: Any) -> bool:
    """Return whether this is a list of numbers, nested to any depth, and so a way to write one array."""
    return isinstance(given, list) and all(isinstance(one, int | float) or is_number_list(one) for one in given)


def address_range(tensor: torch.Tensor) -> range:
    """Return the addresses from a tensor's first element to its last, or none if it holds no data."""
    if not holds_data(tensor) or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
