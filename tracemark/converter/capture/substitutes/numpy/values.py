"""Stand-ins for NumPy's arrays and scalars. Their methods and operators call NumPy's functions, as a model might."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, partialmethod
from typing import Any, NoReturn, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.dynamic_numbers import holds
from tracemark.converter.capture.substitutes.table import refuse
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.capture.tracing.numbers import as_scalar
from tracemark.converter.fx.torch_private import register_pytree_node
from tracemark.ir.types import dtype_name

_Function = TypeVar("_Function", bound=Callable[..., Any])

_METHODS = (
    *("sum", "prod", "mean", "std", "var", "min", "max", "argmin", "argmax", "any", "all", "cumsum", "cumprod"),
    *("round", "clip", "dot", "trace", "argsort", "nonzero", "searchsorted", "conj"),
    *("squeeze", "swapaxes", "ravel", "repeat", "take", "copy"),
)
"""The methods that take the same arguments as the function of their name."""
_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_OTHER_OPERATORS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}

_IMPLEMENTATIONS: dict[tuple[str, str], Callable[..., Any]] = {}
_MIRRORED: "WeakSet[torch.UntypedStorage]" = WeakSet()
"""The memory of reversed arrays and of their originals. NumPy shares it between the two, and torch does not."""


def implements(*functions: Any) -> Callable[[_Function], _Function]:
    """Register what NumPy's functions or ufuncs do with stand-ins. It takes the same arguments as they do."""

    def add(implementation: _Function) -> _Function:
        _IMPLEMENTATIONS.update(dict.fromkeys(map(_full_name, functions), implementation))
        return implementation

    return add


def call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call one of NumPy's functions or ufuncs on stand-ins."""
    if (implementation := _IMPLEMENTATIONS.get(_full_name(function))) is None:
        refuse_numpy(f"the NumPy function {function.__name__}")
    return implementation(*args, **kwargs)


def _full_name(function: Any) -> tuple[str, str]:
    # Unlike the function itself, this stays the same while it is patched.
    return getattr(function, "__module__", ""), function.__name__


def apply_ufunc(operand: Any, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """The `__array_ufunc__` of stand-ins and of symbolic numbers."""
    if method != "__call__":
        refuse_numpy(f"the NumPy function {ufunc.__name__}.{method}")
    return call(ufunc, *operands, **options)


def refuse_numpy(what: str) -> NoReturn:
    refuse(f"{what} cannot be converted. Keep the value as a tensor, and write this step with torch's functions")


def refuse_mixing() -> NoReturn:
    refuse("an operation on both a tensor and a NumPy array cannot be converted. Use torch.from_numpy on the array")


class StandIn:
    """What arrays and scalars have in common."""

    tensor: Tensor
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    __array_ufunc__ = apply_ufunc

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def real(self) -> Any:
        return call(np.real, self)

    @property
    def imag(self) -> Any:
        return call(np.imag, self)

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return stand_in(self.tensor.to(torch_dtype(dtype), copy=copy))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return call(np.ravel, self, order).copy()

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(call, getattr(np, name), self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            refuse_numpy(f"`{name}` of a NumPy array")
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(
            "code that reads a NumPy array's data directly, as other libraries do, cannot be converted. Write this "
            "step with torch's functions. If it fills another array, make that one with `np.zeros_like(a, shape=...)`"
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    def _operator(self, ufunc: np.ufunc, *others: Any) -> Any:
        # A scalar leaves an operator to a tensor on its right, and equals nothing that is not a number.
        if not self.ndim and holds(others, (Tensor, str, type(None))):
            return NotImplemented
        return call(ufunc, self, *others)

    def _reflected(self, ufunc: np.ufunc, other: Any) -> Any:
        return call(ufunc, other, self)


class Array(StandIn):
    """Stands for an `ndarray`, and shares the memory of its tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype, self.shape = tensor, dtype_of(tensor), tuple(tensor.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class that `isinstance` falls back on, so that a model's test for an array holds."""
        return np.ndarray

    def item(self) -> Any:
        return self.tensor.item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getitem__(self, index: Any) -> Any:
        items, reversed_axes = self._torch_index(index)
        return stand_in((mirrored(self.tensor, reversed_axes) if reversed_axes else self.tensor)[items])

    def __setitem__(self, index: Any, value: Any) -> None:
        items, reversed_axes = self._torch_index(index)
        if reversed_axes or self.tensor.untyped_storage() in _MIRRORED:
            refuse(
                "writing to a NumPy array that shares its memory with a reversed one cannot be converted. "
                "Write to a copy, as in `a = a[::-1].copy()`"
            )
        # NumPy reads all of the value first, even if it overlaps what is written.
        self.tensor[items] = to_tensor(value).to(self.tensor.dtype, copy=True)

    def _torch_index(self, index: Any) -> tuple[tuple[Any, ...], list[int]]:
        """Return an index that means to torch what this one does to NumPy, once some axes have been reversed."""
        items = [_index_item(item) for item in (index if isinstance(index, tuple) else (index,))]
        if holds(items, Tensor):
            # NumPy counts an int among the arrays, which decides where their axes go.
            items = [to_tensor([one]) if type(one) in (int, torch.SymInt) else one for one in items]
        masks = [isinstance(one, Tensor) and one.dtype == torch.bool for one in items]
        widths = [one.ndim if is_mask else int(one is not None) for one, is_mask in zip(items, masks, strict=True)]
        axis, reversed_axes = 0, []
        for place, (item, width) in enumerate(zip(items, widths, strict=True)):
            if isinstance(item, slice) and isinstance(item.step, int) and item.step < 0:
                reversed_axes.append(axis)
                start, stop = (one if one is None else -1 - one for one in (item.start, item.stop))
                items[place] = slice(start, stop, -item.step)
            axis += self.ndim - sum(widths) + 1 if item is Ellipsis else width
        return tuple(items), reversed_axes

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(stand_in, self.tensor.unbind())

    def __bool__(self) -> bool:
        return bool(self.tensor)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        refuse_mixing()

    def _in_place(self, ufunc: np.ufunc, other: Any) -> Any:
        return call(ufunc, self, other, out=(self,))


class Scalar(StandIn):
    """Stands for one of NumPy's scalars, such as a `float32`. To torch it is a symbolic number like any other."""

    shape = ()

    def __new__(cls, number: Any, dtype: np.dtype[Any] | None = None) -> Any:
        # Code that copies a symbolic number as `type(number)(node)` gets an ordinary one.
        return cls.__bases__[-1](number) if dtype is None else super().__new__(cls)

    def __init__(self, number: Any, dtype: np.dtype[Any]) -> None:
        self.node, self.dtype, self._number = number.node, dtype, number

    @cached_property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return as_scalar(self._number, torch_dtype(self.dtype))

    def item(self) -> Any:
        return self._number

    tolist = item

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        exact: Any = {"int64": torch.sym_int, "float64": torch.sym_float}.get(np.dtype(dtype).name)
        if exact and self.dtype.kind != "b":
            return scalar(exact(self._number), np.dtype(dtype))
        return super().astype(dtype)


for _name, _ufunc in (_ARITHMETIC | _OTHER_OPERATORS).items():
    setattr(StandIn, f"__{_name}__", partialmethod(StandIn._operator, _ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(StandIn, f"__r{_name}__", partialmethod(StandIn._reflected, _ufunc))
    setattr(Array, f"__i{_name}__", partialmethod(Array._in_place, _ufunc))

# This lets a branch or a loop give an array, as it can a tensor.
register_pytree_node(Array, lambda array: ([array.tensor], None), lambda tensors, _: Array(*tensors))

_SCALAR_CLASSES = {kind: type(Scalar.__name__, (Scalar, kind), {}) for kind in SYMBOLIC}


def scalar(number: Any, dtype: np.dtype[Any]) -> Any:
    """Return NumPy's scalar for one of Python's numbers, which may be symbolic."""
    kind = _SCALAR_CLASSES.get(type(number))
    return kind(number, dtype) if kind else dtype.type(number)


def stand_in(tensor: Tensor) -> Any:
    """Return the array that a tensor stands for, or the scalar if it has no axes."""
    if tensor.ndim or tensor.is_complex():
        return Array(tensor)
    result = scalar(tensor.item(), dtype_of(tensor))
    if isinstance(result, Scalar):
        result.tensor = tensor.clone()
    return result


def is_traced(value: Any) -> bool:
    return holds(value, (StandIn, Tensor, *SYMBOLIC))


def torch_dtype(dtype: Any) -> torch.dtype:
    name = np.dtype(dtype).name
    found = getattr(torch, name, None)
    return found if isinstance(found, torch.dtype) else refuse_numpy(f"a NumPy array of dtype {name}")


def dtype_of(value: Any) -> np.dtype[Any]:
    """Return the dtype that `np.asarray` gives a value."""
    if isinstance(value, StandIn):
        return value.dtype
    if isinstance(value, (Tensor, *SYMBOLIC)):
        return np.dtype(dtype_name(value.dtype) if isinstance(value, Tensor) else value.node.pytype)
    return np.result_type(*map(dtype_of, value)) if is_traced(value) else np.asarray(value).dtype


def to_tensor(value: Any) -> Tensor:
    """Return the tensor for anything that NumPy takes as an array."""
    if isinstance(value, StandIn | Tensor):
        return value.tensor if isinstance(value, StandIn) else value
    dtype = torch_dtype(dtype_of(value))
    if not is_traced(value):
        return torch.tensor(np.array(value, order="C"), dtype=dtype)
    if isinstance(value, list | tuple):
        return torch.stack([to_tensor(one).to(dtype) for one in value])
    return as_scalar(value, dtype)


def to_python(value: Any) -> Any:
    """Return a shape, an axis or a bound with Python's numbers in place of NumPy's."""
    if isinstance(value, list | tuple):
        return tuple(map(to_python, value))
    return value.tolist() if isinstance(value, Array | Scalar | np.ndarray | np.generic) else value


def mirrored(tensor: Tensor, axes: list[int]) -> Tensor:
    """Reverse some axes, and rule out the writes that would show the result to be a copy."""
    result = tensor.flip(axes)
    _MIRRORED.update(one.untyped_storage() for one in (tensor, result))
    return result


def _index_item(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*to_python((item.start, item.stop, item.step)))
    if isinstance(item, list | tuple | Array | np.ndarray):
        indices = to_tensor(item)
        # torch would take bytes for a mask.
        return indices if indices.dtype == torch.bool else indices.long()
    return to_python(item)
