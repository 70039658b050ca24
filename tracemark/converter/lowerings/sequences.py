"""Evenly spaced numbers, window functions and the positions of triangles."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers, resolve
from tracemark.converter.importer.promotion import Argument, RuntimeNumber, Scalar, as_tensor, result_dtype
from tracemark.ir import Dim, SymDim, Value, dims
from tracemark.ir.constants import Number
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import is_integer

_LONGEST_TABLE = 1 << 16


def _tabulate(function: Callable[..., torch.Tensor], b: LoweringBuilder, *args: Any, **kwargs: Any) -> Value:
    """Have eager compute a result that depends only on fixed numbers, so that it matches down to the last bit."""
    if any(isinstance(one, Value | SymDim | RuntimeNumber) for one in args):
        raise Unsupported("its arguments must be known when the model is converted")
    return b.constant(function(*args, **kwargs, device="cpu"))


for _name in ("hann", "hamming", "blackman", "bartlett", "kaiser"):
    lowers(f"aten.{_name}_window")(partial(_tabulate, getattr(torch, f"{_name}_window")))
for _op in resolve("aten.tril_indices", "aten.triu_indices", "aten.range"):
    lowers(_op)(partial(_tabulate, _op))


@lowers("prims.iota")
def iota(
    b: LoweringBuilder, length: Dim, *, start: Dim, step: Dim, dtype: torch.dtype, requires_grad: bool = False
) -> Value:
    if isinstance(step, int):
        return b.cast(b.range(start=start, step=step, length=length), dtype)
    return b.cast(b.add(b.mul(b.iota(length), step), start), dtype)


def _as_whole(number: Scalar) -> Dim | None:
    if isinstance(number, float):
        return int(number) if number.is_integer() and abs(number) <= 2**53 else None
    # Adding 0 makes an int of a bool.
    return number + 0 if isinstance(number, int | SymDim) else None


def _truncated(b: LoweringBuilder, number: Scalar) -> Scalar:
    if isinstance(number, RuntimeNumber):
        return b.as_size(number.value)
    return int(number) if isinstance(number, float) else number


def _whole_range_length(b: LoweringBuilder, start: Dim, stop: Dim, step: Dim) -> Dim | None:
    if dims.at_most(0, step):
        distance, stride = stop - start, step
    elif dims.at_most(step, 0):
        distance, stride = start - stop, -step
    else:
        return None
    return dims.ceil_divide(distance if b.assumes_at_most(0, distance) else dims.maximum(distance, 0), stride)


def _range_length(b: LoweringBuilder, start: Scalar, stop: Scalar, step: Scalar) -> Dim:
    if isinstance(start, int | float) and isinstance(stop, int | float) and isinstance(step, int | float):
        return math.ceil((stop - start) / step)
    first, last, stride = (as_tensor(b, one, torch.float64) for one in (start, stop, step))
    return b.as_size(b.maximum(b.ceil(b.div(b.sub(last, first), stride)), 0), lower=0)


@lowers("aten.arange")
def arange(b: LoweringBuilder, *numbers: Scalar, dtype: torch.dtype | None) -> Value:
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    dtype = dtype or torch.promote_types(result_dtype(*numbers), torch.int64)
    # For an integer result eager truncates the start and the step. For int64, torch 2.13 does so before it counts.
    if dtype == torch.int64 and torch.__version__ < "2.14":
        start, stop, step = (_truncated(b, one) for one in (start, stop, step))
    first, last, stride = map(_as_whole, (start, stop, step))
    if first is not None and last is not None and stride is not None:
        length = _whole_range_length(b, first, last, stride)
        if length is not None:
            return iota(b, length, start=first, step=stride, dtype=dtype)
    wide = torch.int64 if is_integer(dtype) else torch.float64
    offsets = b.mul(b.cast(b.iota(_range_length(b, start, stop, step)), wide), as_tensor(b, step, wide))
    return b.cast(b.add(offsets, as_tensor(b, start, wide)), dtype)


def _evenly_spaced(b: LoweringBuilder, start: Value, end: Value, steps: int) -> Value:
    """Compute `linspace` in float64. Each half is counted from its own end, so that both ends are exact."""
    start, end = b.cast(start, torch.float64), b.cast(end, torch.float64)
    if steps == 1:
        return b.unsqueeze(start, 0)
    step = b.div(b.sub(end, start), steps - 1)
    done = b.cast(b.iota(steps), torch.float64)
    rising, falling = b.add(start, b.mul(done, step)), b.sub(end, b.mul(b.sub(steps - 1, done), step))
    return b.build("where", b.less(done, steps // 2), rising, falling).result


def _is_small_table(start: Argument, end: Argument, steps: int) -> bool:
    return isinstance(start, Number) and isinstance(end, Number) and steps <= _LONGEST_TABLE


def _spacing_dtype(start: Argument, end: Argument, dtype: torch.dtype | None) -> torch.dtype:
    if result_dtype(start, end).is_complex or (dtype and dtype.is_complex):
        raise Unsupported("complex end points must be known when the model is converted")
    return dtype or torch.get_default_dtype()


@lowers("aten.linspace")
def linspace(b: LoweringBuilder, start: Argument, end: Argument, steps: int, *, dtype: torch.dtype | None) -> Value:
    if _is_small_table(start, end, steps):
        return _tabulate(torch.linspace, b, start, end, steps, dtype=dtype)
    dtype = _spacing_dtype(start, end, dtype)
    return b.cast(_evenly_spaced(b, as_tensor(b, start, dtype), as_tensor(b, end, dtype), steps), dtype)


@lowers("aten.logspace")
def logspace(
    b: LoweringBuilder, start: Argument, end: Argument, steps: int, base: float, *, dtype: torch.dtype | None
) -> Value:
    if _is_small_table(start, end, steps):
        return _tabulate(torch.logspace, b, start, end, steps, base, dtype=dtype)
    dtype = _spacing_dtype(start, end, dtype)
    # Eager rounds the end points to the result's dtype, unless there is only one.
    first, last = (as_tensor(b, one, torch.float64 if steps == 1 else dtype) for one in (start, end))
    return b.cast(b.pow(base, _evenly_spaced(b, first, last, steps)), dtype)
