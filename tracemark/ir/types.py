"""Tensor types, and the checks that type rules share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from tracemark.errors import IRError
from tracemark.ir import dims
from tracemark.ir.dims import Dim

Shape: TypeAlias = tuple[Dim, ...]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: torch.dtype
    shape: Shape

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorType":
        return TensorType(tensor.dtype, tuple(tensor.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def with_dtype(self, dtype: torch.dtype) -> "TensorType":
        return TensorType(dtype, self.shape)

    def with_axis(self, axis: int, size: Dim) -> "TensorType":
        return self.with_shape(with_axis_replaced(self.shape, axis, size))

    def conflicts_with(self, other: "TensorType") -> bool:
        """Return whether no tensor can have both types."""
        return self.dtype != other.dtype or shapes_differ(self.shape, other.shape)

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape)) or '()'}]"


def with_axis_replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """Return the shape with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def shapes_differ(a: Shape, b: Shape) -> bool:
    return a != b and (len(a) != len(b) or any(map(dims.differ, a, b)))


def check(condition: bool, problem: str) -> None:
    if not condition:
        raise IRError(problem)


def check_axis(x: TensorType, axis: int) -> None:
    check(0 <= axis < x.rank, "the axis is out of range")


def common_dtype(*types: TensorType | None) -> torch.dtype:
    dtypes = {one.dtype for one in types if one is not None}
    check(len(dtypes) == 1, "the operands differ in dtype")
    return dtypes.pop()


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast shapes. Only a literal 1 stretches: other sizes on one axis count as equal, as the export checked."""
    longest = max(shapes, key=len)
    result = list(longest)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size == 1 or size == result[axis]:
                continue
            check(result[axis] == 1 or not dims.differ(size, result[axis]), "the shapes do not broadcast")
            if result[axis] == 1 or isinstance(size, int):
                result[axis] = size
    return tuple(result)
