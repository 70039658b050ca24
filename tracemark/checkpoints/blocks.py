"""Strided arrays as they lie in a file."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Protocol

import torch

from tracemark.checkpoints.spans import Span
from tracemark.errors import ArtifactError
from tracemark.ir.constants import bytes_of, empty_tensor
from tracemark.support.limits import LARGEST_EXPANSION, MIB

Sizes = tuple[int, ...]

_MOST_STAGED_BYTES = 1 << 23


class Piece(Protocol):
    """An array whose exact place may take some reading to find. It is hashable, and equal ones have equal bytes."""

    @property
    def span(self) -> Span: ...

    def locate(self) -> "Block": ...


@dataclass(frozen=True, slots=True)
class Block:
    """An array in a span of bytes, laid out as a tensor is in its storage."""

    span: Span
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes
    offset: int = 0
    """The position of the first element in the span, counted in elements like the strides."""

    def locate(self) -> "Block":
        return self

    @property
    def extent(self) -> int:
        """The number of stored elements from the block's first to its last."""
        return 0 if 0 in self.shape else 1 + sum(self._reaches())

    def checked(self, holding: str) -> "Block":
        """Return the block, if it fits its span and does not expand past the limit. Errors call it `holding`."""
        self.span.part(0, (self.offset + self.extent) * self.dtype.itemsize if self.extent else 0, holding)
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        if nbytes > max(self.span.size, LARGEST_EXPANSION):
            raise ArtifactError(
                f"{holding} in {self.span.name} repeats {self.span.size:,} bytes to fill {nbytes:,}, "
                f"which is over the limit of {LARGEST_EXPANSION // MIB:,} MiB"
            )
        return self

    def window(self, start: Sizes, axes: Sizes, sizes: Sizes) -> "Block":
        """Return the part of the block that begins at `start` and has these sizes along these axes."""
        offset = self.offset + sum(map(mul, start, self.strides))
        return replace(self, shape=sizes, strides=tuple(self.strides[axis] for axis in axes), offset=offset)

    def read_into(self, target: torch.Tensor) -> None:
        width = self.dtype.itemsize
        is_dense = all(
            size == 1 or stride == dense
            for size, stride, dense in zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        )
        if is_dense and target.is_contiguous():
            self.span.read_into(self.offset * width, bytes_of(target).numpy().data)
        elif self.extent * width <= _MOST_STAGED_BYTES:
            staged = empty_tensor((self.extent,), self.dtype)
            self.span.read_into(self.offset * width, bytes_of(staged).numpy().data)
            target.copy_(staged.as_strided(self.shape, self.strides))
        else:
            reaches = self._reaches()
            axis = reaches.index(max(reaches))
            half = self.shape[axis] // 2
            for first, part in zip((0, half), target.tensor_split([half], axis), strict=True):
                offset = self.offset + first * self.strides[axis]
                replace(self, shape=tuple(part.shape), offset=offset).read_into(part)

    def _reaches(self) -> list[int]:
        return [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]


def dense_strides(shape: Sizes) -> Sizes:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1] if shape else ()
