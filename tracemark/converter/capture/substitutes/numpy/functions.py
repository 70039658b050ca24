"""NumPy's functions on stand-ins. torch's own copy of NumPy does most of the work.

That copy has other rules for dtypes. So NumPy is called as well, on *samples* of the arguments, and its dtypes count.
"""

import math
import operator
import warnings
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple
from torch import Tensor

from tracemark.converter.capture.substitutes.dynamic_numbers import take
from tracemark.converter.capture.substitutes.numpy.values import (
    Array,
    Scalar,
    StandIn,
    call,
    dtype_of,
    implements,
    mirrored,
    refuse_numpy,
    scalar,
    stand_in,
    to_python,
    to_tensor,
    torch_dtype,
)
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar
from tracemark.converter.fx.torch_private import torch_numpy

_REARRANGING = (
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims atleast_1d atleast_2d atleast_3d broadcast_to "
    "copy roll tile repeat take take_along_axis split array_split tril triu real imag shape ndim size"
)
"""The functions that keep their first argument's dtype. After that argument they take only sizes and indices."""
_COMPUTING = (
    "sum prod mean std var min max amin amax ptp argmin argmax any all count_nonzero average "
    "median quantile percentile sort argsort searchsorted nonzero argwhere flatnonzero unique bincount "
    "concatenate stack vstack hstack dstack column_stack append meshgrid diag trace "
    "where round around nan_to_num isclose angle dot inner outer tensordot einsum cross "
    "linalg.norm linalg.inv linalg.det "
    "fft.fft fft.ifft fft.rfft fft.irfft fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2 fft.fftshift fft.ifftshift"
)


def _sample(value: Any) -> Any:
    """Return a real value of the same dtype, and of the shape that this one has for the example."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_sample, value))
    if isinstance(value, Array | Tensor):
        # Zeros are valid as indices, and ones as weights.
        return np.broadcast_to(np.array(dtype_of(value).kind not in "iu", dtype_of(value)), _sample(value.shape))
    if isinstance(value, SYMBOLIC):
        number = value.node.pytype(1 if value.node.hint is None else value.node.hint)
        return value.dtype.type(number) if isinstance(value, Scalar) else number
    return value


def _for_torch(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_for_torch, value))
    if isinstance(value, StandIn | np.ndarray | np.floating | torch.SymFloat) and not isinstance(value, torch.SymInt):
        return to_tensor(value)
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return to_python(value)


def _from_torch(result: Any, sample: Any = None) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_from_torch, result, sample or [None] * len(result)))
    if not isinstance(result, torch_numpy.ndarray):  # type: ignore[attr-defined]
        return result
    return stand_in(result.tensor if sample is None else result.tensor.to(torch_dtype(dtype_of(sample))))


def _call_in_torch(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None:
        refuse_numpy(f"the argument `out` of the NumPy function {name}")
    try:
        return operator.attrgetter(name)(torch_numpy)(*args, **kwargs)
    except (NotImplementedError, TypeError, KeyError):
        refuse_numpy(f"the NumPy function {name} with these arguments")


def _rearrange(name: str, array: Any, *args: Any, **kwargs: Any) -> Any:
    def setting(value: Any) -> Any:
        takes_indices = name in ("take", "take_along_axis", "repeat") and np.ndim(_sample(value)) > 0
        return to_tensor(value).long() if takes_indices else to_python(value)

    named = {key: setting(value) for key, value in kwargs.items()}
    return _from_torch(_call_in_torch(name, (to_tensor(array), *map(setting, args)), named))


def _compute(name: str, *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        try:
            sample = operator.attrgetter(name)(np)(*_sample(args), **{key: _sample(kwargs[key]) for key in kwargs})
        except np.linalg.LinAlgError:
            sample = None
    result = _call_in_torch(name, _for_torch(args), {key: _for_torch(value) for key, value in kwargs.items()})
    return _from_torch(result, sample)


for _names, _implementation in ((_REARRANGING, _rearrange), (_COMPUTING, _compute)):
    for _name in _names.split():
        implements(operator.attrgetter(_name)(np))(partial(_implementation, _name))


# The functions that torch's copy lacks, or computes otherwise than NumPy does.


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Array:
    tensor = to_tensor(m)
    axes = range(tensor.ndim) if axis is None else normalize_axis_tuple(axis, tensor.ndim)
    return Array(mirrored(tensor, list(axes)))


implements(np.flipud)(partial(flip, axis=0))
implements(np.fliplr)(partial(flip, axis=1))


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = a.copy() if isinstance(a, StandIn) else a
    for ufunc, bound in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)):
        result = result if bound is None else call(ufunc, result, bound)
    return result if out is None else call(np.positive, result, out=(out,))


def _accumulate(name: str, a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    dtype = np.cumsum(np.zeros(1, dtype_of(a)), dtype=dtype).dtype
    # torch cannot add unsigned numbers of more than 8 bits.
    tensor = to_tensor(a).to(torch.int64 if dtype.kind in "iu" else torch_dtype(dtype))
    return Array(getattr(torch, name)(tensor.flatten() if axis is None else tensor, axis or 0)).astype(dtype)


implements(np.cumsum)(partial(_accumulate, "cumsum"))
implements(np.cumprod)(partial(_accumulate, "cumprod"))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, **ends: Any) -> Any:
    if ends:
        refuse_numpy("the NumPy function diff with `prepend` or `append`")
    return Array(to_tensor(a).diff(n, axis))


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0, **others: Any) -> Array:
    tensor = to_tensor(array)
    if others or mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or np.ndim(_sample(constant_values)):
        refuse_numpy("the NumPy function pad with these arguments")
    widths = np.broadcast_to(np.array(to_python(pad_width), dtype=object), (tensor.ndim, 2))
    if mode == "constant":
        return Array(torch.constant_pad_nd(tensor, widths[::-1].ravel().tolist(), to_python(constant_values)))
    for axis, (size, (before, after)) in enumerate(zip(tensor.shape, widths.tolist(), strict=True)):
        positions = torch.arange(-before, size + after)
        if mode in ("edge", "wrap"):
            positions = positions.clamp(0, size - 1) if mode == "edge" else positions % size
        else:
            period = 2 * size if mode == "symmetric" else torch.sym_max(2 * size - 2, 1)
            positions = torch.minimum(positions % period, (-positions - (mode == "symmetric")) % period)
        tensor = take(tensor, axis, positions)
    return Array(tensor)


# Functions of sizes


def _reduce_sizes(name: str, on_numbers: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    are_sizes = isinstance(a, list | tuple) and all(isinstance(one, int | torch.SymInt) for one in a)
    if are_sizes and not args and np.dtype(kwargs.get("dtype", int)) == np.int64 and kwargs.keys() <= {"dtype"}:
        return scalar(reduce(on_numbers, to_python(a)), np.dtype(np.int64))
    return _compute(name, Array(to_tensor(a)), *args, **kwargs)


for _function, _on_numbers in (
    *((np.prod, operator.mul), (np.sum, operator.add)),
    *((np.max, torch.sym_max), (np.amax, torch.sym_max), (np.min, torch.sym_min), (np.amin, torch.sym_min)),
):
    implements(_function)(partial(_reduce_sizes, _function.__name__, _on_numbers))


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    if isinstance(a, torch.SymInt | torch.SymFloat) and not decimals:
        return call(np.add, a, 0) if isinstance(a, torch.SymInt) else call(np.rint, a)
    return _compute("round", Array(to_tensor(a)), decimals)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    value = to_tensor(fill_value).to(torch_dtype(dtype or dtype_of(fill_value)))
    sizes = to_python(shape)
    return Array(value.expand(sizes if isinstance(sizes, list | tuple) else (sizes,)).clone())


implements(np.zeros, np.empty)(lambda shape, dtype=float: full(shape, 0.0, dtype))
implements(np.ones)(lambda shape, dtype=float: full(shape, 1.0, dtype))


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    return full(to_tensor(a).shape if shape is None else shape, fill_value, dtype or dtype_of(a))


implements(np.zeros_like, np.empty_like)(lambda a, *args, **kwargs: full_like(a, 0, *args, **kwargs))
implements(np.ones_like)(lambda a, *args, **kwargs: full_like(a, 1, *args, **kwargs))


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows, columns, offset = to_python((N, N if M is None else M, k))
    return Array(torch.arange(columns) - torch.arange(rows)[:, None] == offset).astype(dtype)


@implements(np.arange)
def arange(*numbers: Any, step: Any = 1, dtype: Any = None) -> Any:
    start, stop, step = to_python((0, numbers[0], step) if len(numbers) == 1 else (*numbers, step)[:3])
    if all(isinstance(one, int | torch.SymInt) for one in (start, stop, step)):
        # NumPy gives an empty array where torch raises an error.
        count = torch.sym_max(-((start - stop) // step), 0) if len(numbers) > 1 or step != 1 else stop
        return Array(torch.arange(count) * step + start).astype(dtype or np.int64)
    steps = torch.arange(torch.sym_max(math.ceil((stop - start) / step), 0), dtype=torch.float64)
    return Array(steps * as_scalar(step, torch.float64) + as_scalar(start, torch.float64)).astype(dtype or np.float64)


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    kind = np.result_type(*_sample((start, stop)), 1.0)
    start, stop, num = to_python((start, stop, num))
    steps = torch.arange(num, dtype=torch.float64)
    points = steps * as_scalar((stop - start) / torch.sym_max(num - endpoint, 1), torch.float64) + start
    if endpoint:
        points = torch.where(steps == torch.sym_max(num - 1, 1), as_scalar(stop, torch.float64), points)
    return Array(points.floor() if np.dtype(dtype).kind in "iu" else points).astype(dtype or kind)
