"""Functions that make a tensor from numbers, and that would fix a dynamic size among those numbers."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tracemark.converter.capture.substitutes.dynamic_numbers import Size, holds, is_dynamic, read
from tracemark.converter.capture.substitutes.table import substitutes
from tracemark.converter.capture.tracing.numbers import as_scalar, is_from_data
from tracemark.converter.fx.torch_private import check


def stacked(data: Any, dtype: torch.dtype) -> Tensor:
    """Build a tensor from nested lists of numbers, and of tensors that hold one number each."""
    if not isinstance(data, Sequence):
        return as_scalar(data, dtype)
    return torch.stack([stacked(one, dtype) for one in data])


def _dtype_of(data: Any) -> torch.dtype:
    if isinstance(data, Sequence):
        return reduce(torch.promote_types, map(_dtype_of, data))
    if isinstance(data, Tensor):
        return data.dtype
    if isinstance(data, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(data, int | torch.SymInt) else torch.get_default_dtype()


@substitutes(torch.tensor, torch.as_tensor, torch.asarray)
def from_numbers(data: Any = None, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    if isinstance(data, Tensor) or not is_dynamic(data):
        return NotImplemented
    result = stacked(data, dtype or _dtype_of(data)).to(device)
    return result.detach().requires_grad_() if options.get("requires_grad") else result.detach()


@substitutes(Tensor.new_tensor)
def new_tensor(like: Tensor, data: Any, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    return from_numbers(data, dtype or like.dtype, device or like.device, **options)


def _converted(result: Tensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Tensor:
    result = result.to(device=device, dtype=dtype or torch.get_default_dtype())
    return result if options.get("out") is None else options["out"].copy_(result)


def _indices(count: Size) -> Tensor:
    check(count >= 0)
    return torch.arange(count, dtype=torch.float64)


def _evenly_spaced(start: Any, end: Any, steps: Size) -> Tensor:
    """Compute `linspace` in float64. Each half is counted from its own end, so that both ends are exact."""
    start, end, done = as_scalar(start, torch.float64), as_scalar(end, torch.float64), _indices(steps)
    step = (end - start) / torch.sym_max(steps - 1, 1)
    return torch.where(done < torch.sym_max(steps // 2, 1), start + done * step, end - (steps - 1 - done) * step)


@substitutes(torch.linspace)
def linspace(start: Any, end: Any, steps: Size, **options: Any) -> Any:
    if not is_dynamic(steps) or holds((start, end), complex):
        return NotImplemented
    # Eager first rounds the end points to the result's dtype.
    start, end = (as_scalar(one, options.get("dtype") or torch.get_default_dtype()) for one in (start, end))
    return _converted(_evenly_spaced(start, end, read(steps)), **options)


@substitutes(torch.logspace)
def logspace(start: Any, end: Any, steps: Size, base: float = 10.0, **options: Any) -> Any:
    if not is_dynamic(steps) or holds((start, end), complex):
        return NotImplemented
    return _converted(base ** _evenly_spaced(start, end, read(steps)), **options)


@substitutes(torch.arange)
def arange(*numbers: Any, **options: Any) -> Any:
    """Count the elements with tensors if the step is read from one, since torch would need to know its sign."""
    step = options.get("step", numbers[2] if len(numbers) == 3 else 1)
    if not (isinstance(step, Tensor) or is_from_data(step)) or len(numbers) < 2:
        return NotImplemented
    numbers = *numbers[:2], step
    is_whole = not _dtype_of(numbers).is_floating_point
    start, end, step = (as_scalar(one, torch.float64) for one in numbers)
    options["dtype"] = options.get("dtype") or (torch.int64 if is_whole else None)
    return _converted(start + _indices(((end - start) / step).ceil().long().item()) * step, **options)


def _window(shape: Any, window_length: Size, periodic: bool = True, *settings: float, **options: Any) -> Any:
    """Compute a window from its `shape`, a function of the position between 0 and 1."""
    if not is_dynamic(window_length):
        return NotImplemented
    length = read(window_length)
    named = {name: options.pop(name) for name in ("alpha", "beta") if name in options}
    window = shape(_indices(length) / torch.sym_max(length - int(not periodic), 1), *settings, **named)
    return _converted(torch.where(as_scalar(length, torch.int64) == 1, 1.0, window), **options)


def _hamming(position: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * (2 * math.pi * position).cos()


for _function, _shape in {
    torch.hamming_window: _hamming,
    torch.hann_window: lambda position: _hamming(position, 0.5, 0.5),
    torch.blackman_window: lambda position: _hamming(position, 0.42, 0.5) + 0.08 * (4 * math.pi * position).cos(),
    torch.bartlett_window: lambda position: 1 - (2 * position - 1).abs(),
}.items():
    substitutes(_function)(partial(_window, _shape))


@substitutes(torch.fft.fftfreq)
def fftfreq(n: Size, d: Any = 1.0, **options: Any) -> Any:
    if not is_dynamic(n, d):
        return NotImplemented
    n = read(n)
    bins = _indices(n)
    return _converted(torch.where(bins < (n + 1) // 2, bins, bins - n) / n / d, **options)


@substitutes(torch.fft.rfftfreq)
def rfftfreq(n: Size, d: Any = 1.0, **options: Any) -> Any:
    if not is_dynamic(n, d):
        return NotImplemented
    n = read(n)
    return _converted(_indices(n // 2 + 1) / n / d, **options)


def _triangle_indices(keep: Any, row: Size, col: Size, offset: Size = 0, **options: Any) -> Any:
    if not is_dynamic(row, col, offset):
        return NotImplemented
    diagonals = torch.arange(read(col)) - torch.arange(read(row))[:, None]
    return _converted(keep(diagonals, offset).nonzero().T.contiguous(), **{"dtype": torch.int64, **options})


substitutes(torch.tril_indices)(partial(_triangle_indices, torch.le))
substitutes(torch.triu_indices)(partial(_triangle_indices, torch.ge))


@substitutes(functional.one_hot)
def one_hot(tensor: Tensor, num_classes: Size = -1) -> Any:
    if is_dynamic(num_classes):
        count = read(num_classes)
    elif num_classes == -1:
        count = tensor.max().item() + 1
    else:
        return NotImplemented
    check(count >= 1)
    zeros = tensor.new_zeros((*tensor.shape, count))
    return zeros.scatter(-1, tensor.unsqueeze(-1), 1)
