"""Describes a tensor without data, whose sizes may be symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracemark.converter.fx.torch_private import FakeTensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True, slots=True)
class Layout:
    """All that there is to a fake tensor, apart from the memory that it shares."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
        return Layout(tensor.dtype, device, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    @staticmethod
    def contiguous(dtype: torch.dtype, device: torch.device, shape: Sequence[Any]) -> "Layout":
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * torch.sym_max(size, 1))
        return Layout(dtype, device, tuple(shape), tuple(strides[: len(shape)]))

    @property
    def is_contiguous(self) -> bool:
        """Whether the strides are, on the face of it, those of a new contiguous tensor."""
        return all(map(are_equal, self.strides, Layout.contiguous(self.dtype, self.device, self.shape).strides))


def expression_of(number: Any) -> Any:
    """Return the sympy expression of a symbolic number, or a plain number as it is."""
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def are_equal(size: Any, other: Any) -> bool:
    """Return whether two sizes are spelled alike. Unlike `==`, this assumes nothing."""
    return bool(expression_of(size) == expression_of(other))
