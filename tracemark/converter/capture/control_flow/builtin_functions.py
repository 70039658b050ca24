"""Versions of Python's own functions that keep a number symbolic, for the calls in a rewritten function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tracemark.converter.capture.control_flow.sequences import Rows, Steps, TensorList, steps_of
from tracemark.converter.capture.control_flow.statements import Site, if_, truth
from tracemark.converter.capture.control_flow.variables import Calling
from tracemark.converter.capture.source_files import is_users_file
from tracemark.converter.capture.substitutes.numpy.values import Array
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar, is_from_data, settled
from tracemark.converter.capture.tracing.tracer import current_tracer
from tracemark.converter.fx.torch_private import assert_async


def symbolic(site: Site, function: Any) -> Any:
    """Return the function to call in place of one that the model names."""
    tracer = current_tracer()
    is_method = isinstance(getattr(function, "__self__", None), Tensor)
    version = _METHODS.get(function.__name__) if is_method else _VERSIONS.get(id(function))
    # Libraries test bools with `is`, which would not see through a symbolic one.
    if tracer is None or version is None or (function is bool and not is_users_file(site.path)):
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        if site not in tracer.plan.one_sided:
            result = version(function.__self__, *args, **kwargs) if is_method else version(*args, **kwargs)
            if result is not NotImplemented:
                if isinstance(result, (*SYMBOLIC, Steps, TensorList)):
                    tracer.attempt.suspect(site, "its result is used where only a constant can be")
                for rows in list.copy(result) if isinstance(result, TensorList) else ():
                    tracer.sharing.watch(getattr(rows, "tensor", rows), site)
                return result
        with tracer.attempt.explaining(site):
            return function(*args, **kwargs)

    return call


def as_index(numbers: Any) -> Any:
    """Return a tensor for a `range` of dynamic length that is one of several indices, as in `x[range(n), labels]`."""
    return numbers.item(torch.arange(numbers.length)) if isinstance(numbers, Steps) else numbers


def indexable(site: Site, container: Any) -> Any:
    """Return something to index in place of a container, which may then be given an index that is read from data."""
    is_sequence = type(container) in (list, tuple) or isinstance(container, nn.ModuleList | nn.ParameterList)
    return _Indexable(site, container) if is_sequence and current_tracer() else container


@dataclass(frozen=True, slots=True)
class _Indexable:
    site: Site
    items: Any

    def __getitem__(self, index: Any) -> Any:
        tracer, number = current_tracer(), _number(index) if isinstance(index, Tensor) else index
        if tracer is None or not isinstance(number, torch.SymInt) or not is_from_data(number):
            return self.items[index]
        if self.site in tracer.plan.one_sided:
            with tracer.attempt.explaining(self.site):
                return self.items[int(number)]
        tracer.attempt.suspect(self.site, "the item that it chooses is used in another way than by calling it")
        count = len(self.items)
        tracer.require((number >= -count) & (number < count), "the index is out of range")
        choose = partial(self._choose, number % count, range(count))
        if all(map(callable, self.items)):
            return lambda *args, **kwargs: choose(lambda item: item(*args, **kwargs), args, kwargs)
        return choose(lambda item: item)

    def _choose(self, index: Any, among: range, use: Callable[[Any], Any], *used: Any) -> Any:
        """Branch on an index by halves, so that the branches nest only a few levels deep."""
        if len(among) == 1:
            return use(self.items[among[0]])
        items, middle = self.items, len(among) // 2
        halves = (partial(self._choose, index, half, use, *used) for half in (among[:middle], among[middle:]))
        sides = [Calling(half, (lambda: (items, used),)) for half in halves]
        return if_(self.site, truth(index < among[middle]), *sides)


def _number(value: Any) -> Any:
    if isinstance(value, Tensor):
        torch._check(value.numel() == 1, lambda: "only one element tensors can be converted to Python scalars")
        value = value.reshape(()).item()
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _of_one_number(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def version(*args: Any, **kwargs: Any) -> Any:
        is_traced = len(args) == 1 and not kwargs and isinstance(args[0], (Tensor, *SYMBOLIC))
        return function(_number(args[0])) if is_traced else NotImplemented

    return version


def _as_tensor_does(name: str, number: Any) -> Any:
    """Compute a function of a number with the tensor's method of that name, since a program has no other."""
    result = getattr(as_scalar(number, torch.float64), name)()
    assert_async(result.isfinite(), "math domain error")
    return result.item()


def _log2(number: Any) -> Any:
    # Sizes are rounded to powers of two with this, so it must be exact on them.
    estimate = as_scalar(_as_tensor_does("log2", number), torch.float64)
    return torch.where(2 ** estimate.round() == number, estimate.round(), estimate).item()


def _len(sized: Any) -> Any:
    if isinstance(sized, Steps | TensorList):
        return sized.length
    return sized.shape[0] if isinstance(sized, Tensor | Array) and sized.ndim else NotImplemented


def _range(*bounds: Any) -> Any:
    if not any(isinstance(settled(one), Tensor | torch.SymInt) for one in bounds):
        return NotImplemented
    numbers = list(map(_number, bounds))
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    return Steps(torch.sym_max((span + stride - 1) // stride, 0), lambda position: start + position * step)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (steps := steps_of(iterable)) is None:
        return NotImplemented
    return replace(steps, item=lambda position: (start + position, steps.item(position)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    parts = [one for one in map(steps_of, iterables) if one]
    if not parts or len(parts) < len(iterables):
        return NotImplemented
    length = parts[0].length
    for other in parts[1:]:
        if strict:
            torch._check(length == other.length)
        length = torch.sym_min(length, other.length)
    return Steps(length, lambda position: tuple(one.item(position) for one in parts))


def _reversed(sequence: Any) -> Any:
    if isinstance(sequence, Tensor) or (steps := steps_of(sequence)) is None:
        return NotImplemented
    return replace(steps, item=lambda position: steps.item(steps.length - 1 - position))


def _sum(items: Any, start: Any = 0) -> Any:
    return start + torch.stack(items).sum(0) if isinstance(items, TensorList) else NotImplemented


def _list(*items: Any) -> Any:
    return items[0].copy() if items and isinstance(items[0], TensorList) else NotImplemented


def _unbind(input: Tensor, dim: int = 0) -> Any:
    is_dynamic = isinstance(settled(input.shape[dim]), torch.SymInt)
    return TensorList([Rows(input.movedim(dim, 0))]) if is_dynamic else NotImplemented


def _split(tensor: Tensor, split_size: int | Sequence[int], dim: int = 0) -> Any:
    length = settled(tensor.shape[dim])
    if not isinstance(length, torch.SymInt) or not isinstance(split_size, int):
        return NotImplemented

    def chunk(position: Any) -> Tensor:
        start = position * split_size
        return tensor.narrow(dim, start, 1 if split_size == 1 else torch.sym_min(length - start, split_size))

    return Steps((length + split_size - 1) // split_size, chunk)


def _tolist(tensor: Tensor) -> Any:
    steps = steps_of(tensor) and steps_of(tensor.clone())
    return replace(steps, item=lambda position: steps.item(position).tolist()) if steps else NotImplemented


_METHODS: dict[str, Callable[..., Any]] = {"unbind": _unbind, "split": _split, "tolist": _tolist}
_BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    bool: _of_one_number(truth),
    int: _of_one_number(torch.sym_int),
    float: _of_one_number(torch.sym_float),
    math.sqrt: _of_one_number(lambda number: torch.sym_sqrt(torch.sym_float(number))),
    math.log2: _of_one_number(_log2),
    **{getattr(math, name): _of_one_number(partial(_as_tensor_does, name)) for name in ("log", "exp", "sin", "cos")},
    math.floor: _of_one_number(math.floor),
    math.ceil: _of_one_number(math.ceil),
    math.isnan: _of_one_number(lambda number: number != number),
    math.isinf: _of_one_number(lambda number: abs(number) == math.inf),
    math.isfinite: _of_one_number(lambda number: abs(number) < math.inf),
    divmod: lambda left, right: (left // right, left % right) if isinstance(left, SYMBOLIC) else NotImplemented,
    len: _len,
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    sum: _sum,
    list: _list,
    tuple: _list,
    torch.unbind: _unbind,
    torch.split: _split,
}
_VERSIONS = {id(function): version for function, version in _BY_FUNCTION.items()}

NAMES = frozenset(function.__name__ for function in _BY_FUNCTION).union(_METHODS)
"""The names under which a call may be of one of these functions."""
