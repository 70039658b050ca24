"""Elementwise primitives. Operands broadcast and share one dtype; promotion is always an explicit `cast`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tracemark.ir.definition import OpDef, define, register
from tracemark.ir.types import TensorType, broadcast, check, common_dtype, is_integer

_Domain = Callable[[torch.dtype], bool]


def _floats(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _numbers(dtype: torch.dtype) -> bool:
    return dtype != torch.bool


def _bools(dtype: torch.dtype) -> bool:
    return dtype == torch.bool


def _anything(dtype: torch.dtype) -> bool:
    return True


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Divide, rounding integers towards zero."""
    return torch.div(a, b, rounding_mode="trunc" if is_integer(a.dtype) else None)


FLOAT_FUNCTIONS = (
    *("exp", "log", "sqrt", "reciprocal", "erf", "sigmoid", "floor", "ceil", "round"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

_Table = dict[str, tuple[Callable[..., Tensor], int, _Domain]]

_KEEPING_DTYPE: _Table = {
    **{name: (getattr(torch, name), 1, _floats) for name in FLOAT_FUNCTIONS},
    "neg": (torch.neg, 1, _numbers),
    "abs": (torch.abs, 1, _numbers),
    "relu": (torch.relu, 1, _numbers),
    "add": (torch.add, 2, _numbers),
    "sub": (torch.sub, 2, _numbers),
    "mul": (torch.mul, 2, _numbers),
    "div": (_divide, 2, _numbers),
    "pow": (torch.pow, 2, _numbers),
    "fmod": (torch.fmod, 2, _floats),
    "remainder": (torch.remainder, 2, is_integer),
    "minimum": (torch.minimum, 2, _numbers),
    "maximum": (torch.maximum, 2, _numbers),
    "logical_not": (torch.logical_not, 1, _bools),
    "logical_and": (torch.logical_and, 2, _bools),
    "logical_or": (torch.logical_or, 2, _bools),
    "logical_xor": (torch.logical_xor, 2, _bools),
    "bitwise_not": (torch.bitwise_not, 1, is_integer),
    "bitwise_and": (torch.bitwise_and, 2, is_integer),
    "bitwise_or": (torch.bitwise_or, 2, is_integer),
    "bitwise_xor": (torch.bitwise_xor, 2, is_integer),
}

_GIVING_BOOL: _Table = {
    "is_nan": (torch.isnan, 1, _floats),
    "equal": (torch.eq, 2, _anything),
    "less": (torch.lt, 2, _numbers),
    "less_equal": (torch.le, 2, _numbers),
}


def _infer(arity: int, domain: _Domain, result: torch.dtype | None, *operands: TensorType) -> TensorType:
    check(len(operands) == arity, "the number of operands is wrong")
    dtype = common_dtype(*operands)
    check(domain(dtype), "the op does not take this dtype")
    return TensorType(result or dtype, broadcast(*[operand.shape for operand in operands]))


for _table, _result in ((_KEEPING_DTYPE, None), (_GIVING_BOOL, torch.bool)):
    for _kind, (_evaluate, _arity, _domain) in _table.items():
        register(OpDef(_kind, partial(_infer, _arity, _domain, _result), _evaluate, elementwise=True))


@define("cast", elementwise=True)
class Cast:
    @staticmethod
    def infer(x: TensorType, *, dtype: torch.dtype) -> TensorType:
        return x.with_dtype(dtype)

    @staticmethod
    def evaluate(x: Tensor, *, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)


@define("where", elementwise=True)
class Where:
    @staticmethod
    def infer(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        check(condition.dtype == torch.bool, "the condition is not bool")
        return TensorType(common_dtype(a, b), broadcast(condition.shape, a.shape, b.shape))

    @staticmethod
    def evaluate(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition, a, b)


@define("clip", elementwise=True)
class Clip:
    """Clamps between two numbers. The bounds are attributes, which lets runtimes fuse the op into a convolution."""

    @staticmethod
    def infer(x: TensorType, *, lower: float, upper: float) -> TensorType:
        check(x.dtype.is_floating_point and lower <= upper, "it takes floats and ordered bounds")
        return x

    @staticmethod
    def evaluate(x: Tensor, *, lower: float, upper: float) -> Tensor:
        return x.clamp(lower, upper)
