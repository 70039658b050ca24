"""The tensors that a path or a mapping offers as weights."""

import os
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from tracemark.checkpoints import Checkpoint, open_checkpoint
from tracemark.checkpoints.checkpoint import lazy_tensor
from tracemark.converter.weight_checksums import changed_weight_error
from tracemark.errors import ConversionError, UsageError
from tracemark.ir import TensorType
from tracemark.ir.buffers import checksum, fresh, same_bytes
from tracemark.ir.constants import Constant, Deferred, holds_data
from tracemark.ir.types import dtype_name
from tracemark.support.files import PathLike

Weights: TypeAlias = PathLike | Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Offer:
    key: str
    type: TensorType
    identity: Hashable
    """Equal only for equal bytes."""
    read: Callable[[], torch.Tensor]

    def equals(self, other: "Offer") -> bool:
        if self.identity == other.identity:
            return True
        ours, theirs = self.read(), other.read()
        wider = max(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        return same_bytes(ours.to(wider), theirs.to(wider))

    def casts_to(self, dtype: torch.dtype) -> bool:
        """Integers where floats are expected are quantised weights, which mean nothing without their scales."""
        ours = self.type.dtype
        return (ours.is_floating_point, ours.is_complex) == (dtype.is_floating_point, dtype.is_complex)

    def constant(self, dtype: torch.dtype, name: str) -> Constant:
        return Deferred(self.type.with_dtype(dtype), name, self.identity, partial(self._read_as, dtype))

    def _read_as(self, dtype: torch.dtype) -> torch.Tensor:
        tensor = self.read()
        if tensor.dtype == dtype:
            return tensor
        cast = fresh(tensor.shape, dtype).copy_(tensor)
        if not _survives(tensor, cast):
            raise ConversionError(
                f"the weight {self.key!r} has values that the model's {dtype_name(dtype)} cannot hold"
            )
        return cast


def _survives(tensor: torch.Tensor, cast: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return cast.to(torch.int64).equal(tensor.to(torch.int64))
    # Rounding is expected, and overflow is not. bfloat16 reaches as far as float32 but for its last step.
    limit = torch.finfo(cast.dtype).max
    if torch.finfo(tensor.dtype).max <= 2 * limit or not tensor.numel():
        return True
    return not (tensor.abs().nan_to_num_(0, 0) > limit).any()


def checked_weights(weights: Weights | None) -> Weights | None:
    if not isinstance(weights, str | os.PathLike | Mapping | None):
        raise UsageError(f"weights takes a path or a mapping of tensors, not {type(weights).__name__}")
    return weights


def opened(weights: Weights) -> Mapping[str, Any]:
    return weights if isinstance(weights, Mapping) else open_checkpoint(weights)


def offer(weights: Mapping[str, Any], key: str) -> Offer:
    """Any other mapping is asked once for the type and again for the data, in case it is lazy too."""
    if isinstance(weights, ChainMap):
        return offer(next(one for one in weights.maps if key in one), key)
    if isinstance(weights, Checkpoint):
        tensor = lazy_tensor(weights, key)
        return Offer(key, TensorType(tensor.dtype, tensor.shape), tensor, partial(tensor.read, key))
    first = _look_up(weights, key)
    read = partial(_look_up_again, weights, key, _contents(first))
    return Offer(key, TensorType.of(first), (id(weights), key), read)


def _look_up_again(weights: Mapping[str, Any], key: str, contents: Hashable) -> torch.Tensor:
    """The mapping is the caller's, who may have changed it since the conversion read from it."""
    if key not in weights or _contents(tensor := _look_up(weights, key)) != contents:
        raise changed_weight_error(key)
    return tensor


def _contents(tensor: torch.Tensor) -> Hashable:
    return TensorType.of(tensor), tensor.stride(), checksum(tensor)


def _look_up(weights: Mapping[str, Any], key: str) -> torch.Tensor:
    value = weights[key]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if (
        not isinstance(value, torch.Tensor)
        or not holds_data(value)
        or value.layout != torch.strided
        or value.is_quantized
    ):
        raise UsageError(f"the weights hold no dense tensor with data under {key!r}")
    return value.detach().cpu()
