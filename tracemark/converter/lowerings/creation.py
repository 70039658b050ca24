"""Tensors made from numbers and sizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, lowers
from tracemark.converter.promotion import Scalar, as_tensor, result_dtype, scalar_dtype
from tracemark.ir import Dim, SymDim, Value, dims


@lowers(aten.full.default)
def full(b: LoweringBuilder, shape: Sequence[Dim], fill: Scalar, *, dtype: torch.dtype | None) -> Value:
    return b.expand(as_tensor(b, fill, dtype or scalar_dtype(fill)), shape)


@lowers(aten.new_full)
def new_full(b: LoweringBuilder, x: Value, shape: Sequence[Dim], fill: Scalar, *, dtype: torch.dtype | None) -> Value:
    return full(b, shape, fill, dtype=dtype or x.dtype)


@lowers(aten.full_like)
def full_like(b: LoweringBuilder, x: Value, fill: Scalar, *, dtype: torch.dtype | None) -> Value:
    return new_full(b, x, x.shape, fill, dtype=dtype)


# Uninitialised memory may hold anything, so zeros will do.
for _name, _fill in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    lowers(getattr(aten, _name))(partial(full, fill=_fill))
    lowers(getattr(aten, f"new_{_name}"))(partial(new_full, fill=_fill))
    lowers(getattr(aten, f"{_name}_like"))(partial(full_like, fill=_fill))


@lowers(aten.scalar_tensor)
def scalar_tensor(b: LoweringBuilder, value: Scalar, *, dtype: torch.dtype | None) -> Value:
    return as_tensor(b, value, dtype or torch.get_default_dtype())


@lowers(aten.arange)
def arange(b: LoweringBuilder, *numbers: Scalar, dtype: torch.dtype | None) -> Any:
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if not (isinstance(start, int | SymDim) and isinstance(stop, int | SymDim) and isinstance(step, int)):
        return NotImplemented
    distance = stop - start if step > 0 else start - stop
    length = dims.ceil_divide(distance if b.assumes_at_most(0, distance) else dims.maximum(distance, 0), abs(step))
    return b.cast(b.range(start=start, step=step, length=length), dtype or result_dtype(*numbers))
