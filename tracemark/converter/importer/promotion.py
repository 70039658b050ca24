"""Makes explicit the casts that an exported graph does not show: eager's type promotion, and `torch.autocast`."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from tracemark.converter.fx import schemas
from tracemark.converter.fx.torch_private import OpOverload, has_kernel_for_dispatch_key
from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.ir import Builder, SymDim, Value
from tracemark.ir.constants import Number
from tracemark.ir.types import is_half


@dataclass(frozen=True, slots=True)
class RuntimeNumber:
    """A Python float or bool that is known only when the model runs, held as a 0-d float64 or bool tensor."""

    value: Value


Scalar: TypeAlias = Number | SymDim | RuntimeNumber
Argument: TypeAlias = Value | Scalar


def scalar_dtype(scalar: Scalar) -> torch.dtype:
    if isinstance(scalar, RuntimeNumber):
        return torch.bool if scalar.value.dtype == torch.bool else torch.get_default_dtype()
    if isinstance(scalar, int | SymDim):
        return torch.bool if isinstance(scalar, bool) else torch.int64
    return torch.get_default_dtype().to_complex() if isinstance(scalar, complex) else torch.get_default_dtype()


def result_dtype(*arguments: Argument) -> torch.dtype:
    """Promote as eager does: tensors with axes outrank 0-d ones, then numbers, unless the lower is of a higher kind."""
    tiers = (
        [one.dtype for one in arguments if isinstance(one, Value) and one.rank],
        [one.dtype for one in arguments if isinstance(one, Value) and not one.rank],
        [scalar_dtype(one) for one in arguments if not isinstance(one, Value)],
    )
    dtypes = [reduce(torch.promote_types, tier) for tier in reversed(tiers) if tier]
    return reduce(_outrank, dtypes)


def _outrank(lower: torch.dtype, higher: torch.dtype) -> torch.dtype:
    if lower.is_complex and not higher.is_complex:
        return higher.to_complex() if higher.is_floating_point else lower
    if higher == torch.bool or (lower.is_floating_point and not is_inexact(higher)):
        return torch.promote_types(higher, lower)
    return higher


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def float_result_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the result dtype of an op that always gives floats."""
    return dtype if is_inexact(dtype) else torch.get_default_dtype()


def computing_dtype(dtype: torch.dtype, *arguments: Argument) -> torch.dtype:
    """Return the dtype to compute in. Eager keeps a number at float32 beside a 16-bit tensor that may not hold it."""
    if not is_half(dtype):
        return dtype
    limits = torch.finfo(dtype)
    for one in arguments:
        if isinstance(one, int | float):
            if one and math.isfinite(one) and not limits.tiny <= abs(one) <= limits.max:
                return torch.float32
        elif not isinstance(one, Value) or (one.dtype != dtype and one.dtype != torch.bool):
            return torch.float32
    return dtype


def as_tensor(b: Builder, argument: Argument, dtype: torch.dtype) -> Value:
    return b.tensor(argument.value if isinstance(argument, RuntimeNumber) else argument, dtype)


def promoted(b: Builder, *arguments: Argument) -> list[Value]:
    dtype = result_dtype(*arguments)
    return [as_tensor(b, argument, dtype) for argument in arguments]


def autocast_arguments(b: LoweringBuilder, node: Node, args: Any) -> Any:
    """Cast a node's arguments as autocast does: to the dtype of the result, whatever its policy for the op."""
    op, result = node.target, node.meta.get("val")
    if not isinstance(op, OpOverload) or not isinstance(result, torch.Tensor) or not result.is_floating_point():
        return args
    if op.name() == "torchvision::roi_align":
        # It computes in float32 and casts only its result, as its lowering does.
        return args
    key = "AutocastCPU" if result.device.type == "cpu" else "AutocastCUDA"
    if not has_kernel_for_dispatch_key(op.name(), key) and not schemas.is_composite(op):
        return args

    def cast(one: Any) -> Any:
        is_eligible = isinstance(one, Value) and one.dtype.is_floating_point and one.dtype != torch.float64
        return b.cast(one, result.dtype) if is_eligible else one

    return map_aggregate(args, cast)
