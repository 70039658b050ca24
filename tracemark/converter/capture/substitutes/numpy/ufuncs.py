"""NumPy's *ufuncs*, its element-wise functions, on stand-ins. NumPy itself says which dtypes each computes in."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.dynamic_numbers import holds
from tracemark.converter.capture.substitutes.numpy.values import (
    Array,
    Scalar,
    dtype_of,
    implements,
    refuse_mixing,
    refuse_numpy,
    scalar,
    stand_in,
    to_python,
    to_tensor,
    torch_dtype,
)
from tracemark.converter.capture.substitutes.table import refuse
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar, is_from_data

_SAME_NAMES = (
    "add subtract multiply divide floor_divide remainder fmod float_power negative absolute square sqrt matmul "
    "exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 floor ceil trunc copysign hypot deg2rad rad2deg "
    "sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh maximum minimum fmax fmin "
    "isnan isinf isfinite logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor "
    "less less_equal greater greater_equal not_equal"
)
_ON_TENSORS: dict[np.ufunc, Callable[..., Tensor]] = {
    **{getattr(np, name): getattr(torch, name) for name in _SAME_NAMES.split()},
    np.equal: torch.eq,
    np.power: torch.pow,
    np.rint: torch.round,
    np.fabs: torch.abs,
    np.positive: torch.clone,
    np.invert: torch.bitwise_not,
    np.radians: torch.deg2rad,
    np.degrees: torch.rad2deg,
    np.left_shift: torch.bitwise_left_shift,
    np.right_shift: torch.bitwise_right_shift,
    np.conjugate: lambda x: x.conj_physical().clone(),
    np.reciprocal: torch.reciprocal,
    np.sign: lambda x: torch.where(x.isnan(), x, x.sgn()),
}
_ON_NUMBERS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.absolute: abs,
    np.floor: math.floor,
    np.ceil: math.ceil,
    np.trunc: math.trunc,
    np.rint: round,
    np.negative: operator.neg,
    np.maximum: torch.sym_max,
    np.minimum: torch.sym_min,
    np.sqrt: torch.sym_sqrt,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.square: lambda number: number * number,
}
"""The ufuncs that torch can compute on symbolic numbers, so that sizes made from the result follow the inputs'."""

_NUMBERS = (int, float, np.generic, torch.SymInt, torch.SymFloat)


def _kind_of(operand: Any) -> Any:
    """Return an operand's dtype. For Python's numbers, which adapt to the other operand, return their class."""
    kind = operand.node.pytype if isinstance(operand, SYMBOLIC) and not isinstance(operand, Scalar) else type(operand)
    return kind if kind in (int, float, complex) else dtype_of(operand)


def _apply(ufunc: np.ufunc, *operands: Any, out: Any = None, dtype: Any = None, **others: Any) -> Any:
    if others:
        refuse_numpy(f"the argument `{next(iter(others))}` of the NumPy function {ufunc.__name__}")
    if any(isinstance(one, Tensor) for one in operands):
        refuse_mixing()
    if out and not isinstance(out[0], Array):
        refuse("writing into a fixed NumPy array cannot be converted. Make a new one, as in `a = a + b`")
    signature = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    *inputs, output = ufunc.resolve_dtypes((*map(_kind_of, operands), None), **signature)  # type: ignore[arg-type]
    if ufunc in _ON_NUMBERS and not out and _is_as_in_python(operands, inputs[0]):
        return _on_numbers(ufunc, to_python(operands), inputs[0], output)
    if output.kind == "b" and inputs[0].kind in "iu" and holds(operands, (int, torch.SymInt)):
        # NumPy compares with Python's ints exactly, even those that the array's dtype cannot hold.
        inputs = [np.dtype(np.int64)] * ufunc.nin
    tensors = (
        (as_scalar(one, kind) if type(one) in (int, float) else to_tensor(one).to(kind))
        for one, kind in zip(operands, map(torch_dtype, inputs), strict=True)
    )
    result = stand_in(_ON_TENSORS[ufunc](*tensors).to(torch_dtype(output)))
    if not out:
        return result
    if not np.can_cast(output, out[0].dtype, "same_kind"):
        raise TypeError(f"Cannot cast ufunc {ufunc.__name__!r} output from {output} to {out[0].dtype}")
    out[0][...] = result
    return out[0]


def _is_as_in_python(operands: tuple[Any, ...], computed_in: np.dtype[Any]) -> bool:
    """Return whether Python's arithmetic will do. Floats from data may be 0 or NaN, where Python raises an error."""
    is_exact = computed_in == np.int64 or (computed_in == np.float64 and not any(map(is_from_data, operands)))
    return is_exact and all(isinstance(one, _NUMBERS) and dtype_of(one).kind != "b" for one in operands)


def _on_numbers(ufunc: np.ufunc, numbers: tuple[Any, ...], computed_in: np.dtype[Any], output: np.dtype[Any]) -> Any:
    if computed_in.kind == "f":
        numbers = tuple(map(torch.sym_float, numbers))
    result = _ON_NUMBERS[ufunc](*numbers)
    return scalar(torch.sym_float(result) if output.kind == "f" else result, output)


for _ufunc in _ON_TENSORS:
    implements(_ufunc)(partial(_apply, _ufunc))
