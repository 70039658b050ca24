"""Operators that create, fill, copy or cast a tensor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, Scalar, as_tensor, scalar_dtype
from tracemark.ir import Dim, Value
from tracemark.ir.ops.quantization import FP8

_LARGEST_ROUNDED_TO_FP8 = 464.0
_FP8_OVERFLOWS_TO_NAN = bool(torch.tensor(1e3, device="cpu").to(FP8).float().isnan())
"""Whether eager does so, as in torch 2.11. Later releases give the largest number, as every target does."""


@lowers("aten.full.default", "prims.full")
def full(
    b: LoweringBuilder, shape: Sequence[Dim], fill: Scalar, *, dtype: torch.dtype | None, requires_grad: bool = False
) -> Value:
    return b.expand(as_tensor(b, fill, dtype or scalar_dtype(fill)), shape)


@lowers("aten.new_full")
def new_full(b: LoweringBuilder, x: Value, shape: Sequence[Dim], fill: Scalar, *, dtype: torch.dtype | None) -> Value:
    return full(b, shape, fill, dtype=dtype or x.dtype)


@lowers("aten.full_like")
def full_like(b: LoweringBuilder, x: Value, fill: Scalar, *, dtype: torch.dtype | None) -> Value:
    return new_full(b, x, x.shape, fill, dtype=dtype)


# Uninitialised memory may hold anything, so zeros will do.
for _name, _fill in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    lowers(f"aten.{_name}")(partial(full, fill=_fill))
    lowers(f"aten.new_{_name}")(partial(new_full, fill=_fill))
    lowers(f"aten.{_name}_like")(partial(full_like, fill=_fill))


@lowers("aten.scalar_tensor", "prims.scalar_tensor")
def scalar_tensor(b: LoweringBuilder, value: Scalar, *, dtype: torch.dtype | None) -> Value:
    return as_tensor(b, value, dtype or torch.get_default_dtype())


@lowers("aten.empty_strided", "aten.empty_permuted", "prims.empty", "prims.empty_strided", "prims.empty_permuted")
def empty_with_layout(
    b: LoweringBuilder, shape: Sequence[Dim], *layout: Any, dtype: torch.dtype | None, requires_grad: bool = False
) -> Value:
    return full(b, shape, 0.0, dtype=dtype)


@lowers("aten.new_empty_strided")
def new_empty_strided(
    b: LoweringBuilder, x: Value, shape: Sequence[Dim], strides: Sequence[Dim], *, dtype: torch.dtype | None
) -> Value:
    return new_full(b, x, shape, 0.0, dtype=dtype)


@lowers("aten.eye")
def eye(b: LoweringBuilder, *sizes: Dim, dtype: torch.dtype | None) -> Value:
    return b.cast(b.equal(b.iota(sizes[0], 0, 2), b.iota(sizes[-1], 1, 2)), dtype or torch.get_default_dtype())


@lowers(
    *("aten.alias", "aten.clone", "aten.contiguous", "aten.detach", "aten.detach_", "aten.requires_grad_"),
    *("aten.lift_fresh", "aten.lift_fresh_copy", "aten.alias_copy", "aten.detach_copy", "prims.clone", "prims.view_of"),
)
def same_values(b: LoweringBuilder, x: Value, *options: Any) -> Value:
    return x


@lowers("aten.to", "aten._to_copy", "aten.type_as", "prims.convert_element_type")
def to(b: LoweringBuilder, x: Value, dtype: torch.dtype | Value | None = None, copy: bool = False) -> Value:
    dtype = dtype.dtype if isinstance(dtype, Value) else dtype or x.dtype
    if dtype == FP8 != x.dtype and _FP8_OVERFLOWS_TO_NAN:
        x = b.cast(x, torch.float32)
        x = b.where(b.less(_LARGEST_ROUNDED_TO_FP8, b.abs(x)), torch.nan, x)
    return b.cast(x, dtype)


@lowers("aten.copy", "aten.fill", "prims.fill")
def overwrite(b: LoweringBuilder, x: Value, source: Argument) -> Value:
    value = as_tensor(b, source, x.dtype)
    # An assignment drops leading axes of size 1.
    return b.expand(b.reshape(value, value.shape[max(value.rank - x.rank, 0) :]), x.shape)


@lowers("aten.zero")
def zero(b: LoweringBuilder, x: Value) -> Value:
    return overwrite(b, x, 0)
