"""Splits a signature into the caller's tensors and the state, and checks a call's arrays against it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracemark.errors import InputError
from tracemark.runtime.gpu.arrays import DeviceArray, borrowed, bounds, is_writable, may_share_memory
from tracemark.runtime.gpu.memory import Gpu
from tracemark.runtime.states import Dense
from tracemark.signatures.signature import Signature, TensorSpec
from tracemark.signatures.size_checker import Shapes, SizeChecker
from tracemark.signatures.size_expressions import contiguity_of
from tracemark.support.arrays import Array, numpy_dtype

_MOST_REMEMBERED_SHAPES = 1024
_MOST_OVERLAP_WORK = 100_000
"""A bound on the work of telling whether two arrays share an element, which can take exponential time."""


class InputChecker:
    """Checks a call's arrays before the engine sees them. The signature's inputs other than `inputs` are states."""

    def __init__(self, signature: Signature, inputs: Sequence[TensorSpec], has_engines: bool = False) -> None:
        self.specs = {spec.name: spec for spec in inputs}
        self._dtypes = {spec.name: numpy_dtype(spec.dtype) for spec in inputs}
        self._written = {str(spec.updates) for spec in signature.outputs if spec.updates in self.specs}
        reasons = {condition.expression: condition.reason for condition in signature.conditions}
        self._contiguous = {name: reasons[contiguity_of(name)] for name in self.specs if contiguity_of(name) in reasons}
        self._sizes = SizeChecker(signature, {spec.name for spec in signature.inputs} - self.specs.keys(), has_engines)
        self._values = [name for name in self._sizes.sizes_by_value if name in self.specs]
        self._accepted: set[tuple[object, ...]] = set()

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu | None = None) -> dict[str, Any]:
        """Return a call's arguments as arrays by input name, or raise an InputError.

        They are NumPy arrays, except that one which is on the model's `gpu` is a `DeviceArray`.
        """
        arrays = _bind(self.specs, args, kwargs)
        sizes: list[object] = []
        for name, dtype in self._dtypes.items():
            array = arrays[name]
            if (
                type(array) is not np.ndarray
                or array.dtype != dtype
                or not array.flags.aligned
                or name in self._written
            ):
                arrays[name] = array = self._as_array(self.specs[name], dtype, array, gpu)
            sizes.append(array.shape)
        if self._written or self._contiguous:
            self._check_memory(arrays)
        for name in self._values:
            _check_rank(self.specs[name], arrays[name])
            sizes.append(np.asarray(arrays[name]).item())
        if (key := tuple(sizes)) not in self._accepted:
            for name, spec in self.specs.items():
                _check_rank(spec, arrays[name])
            self.check_sizes(arrays, {})
            if len(self._accepted) >= _MOST_REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(key)
        return arrays

    def check_sizes(self, arrays: Mapping[str, Dense], states: Shapes) -> dict[str, int]:
        """Return the named sizes that the arrays and the shapes of the states determine."""
        shapes = {name: array.shape for name, array in arrays.items()}
        shapes.update(states)
        values = {name: np.asarray(arrays[name]).item() for name in self._values} if self._values else {}
        return self._sizes.check(shapes, values)

    def _check_memory(self, arrays: Mapping[str, Dense]) -> None:
        for name, reason in self._contiguous.items():
            if isinstance(array := arrays[name], np.ndarray) and not array.flags.c_contiguous:
                raise InputError(f"input {name!r} is not contiguous, but that is expected, as {reason}")
        for name in self._written:
            if isinstance(array := arrays[name], np.ndarray) and _may_overlap_itself(array):
                raise InputError(f"input {name!r} is written to by the model, but its elements share memory")
        around: list[tuple[int, str]] = []
        for (start, end), name in sorted((bounds(array), name) for name, array in arrays.items()):
            around = [(other_end, other) for other_end, other in around if other_end > start]
            for _, other in around:
                written, read = (other, name) if other in self._written else (name, other)
                if written in self._written and _share_memory(arrays[written], arrays[read]):
                    raise InputError(
                        f"input {written!r} is written to by the model, but shares memory with input {read!r}; "
                        "pass a copy for one of them"
                    )
            around.append((end, name))

    def _as_array(self, spec: TensorSpec, dtype: np.dtype[Any], given: Any, gpu: Gpu | None) -> Dense:
        array = given if type(given) is np.ndarray else _convert(spec, dtype, given, gpu)
        if isinstance(array, DeviceArray):
            if array.dtype != dtype:
                raise InputError(f"input {spec.name!r} has dtype {array.dtype}, but {spec.dtype} is expected")
            if spec.name in self._written and not is_writable(array):
                raise InputError(f"input {spec.name!r} is written to by the model, so a writable array is expected")
            return array
        if array.dtype != dtype or not array.flags.aligned:
            if array.dtype not in (dtype, dtype.newbyteorder()):
                raise InputError(f"input {spec.name!r} has dtype {array.dtype}, but {spec.dtype} is expected")
            array = array.astype(dtype)
        if spec.name in self._written and (not array.flags.writeable or (array is not given and array.flags.owndata)):
            wanted = "an aligned array in this machine's byte order" if _is_writable(given) else "a writable array"
            raise InputError(f"input {spec.name!r} is written to by the model, so {wanted} is expected")
        return array


@dataclass(frozen=True, slots=True)
class Interface:
    """An entry point's signature, split into what the caller passes and gets, and the states that a session keeps."""

    signature: Signature
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[str, ...]
    uses_state: bool
    checker: InputChecker
    plain_outputs: tuple[str, ...] | None
    """The outputs' names, if the call has no effect but to give them."""

    @staticmethod
    def of(signature: Signature, states: Mapping[str, Array], has_engines: bool = False) -> "Interface":
        inputs = tuple(spec for spec in signature.inputs if spec.name not in states)
        outputs = tuple(spec for spec in signature.outputs if spec.updates is None)
        used = tuple(spec.name for spec in signature.inputs if spec.name in states)
        uses_state = bool(used) or any(spec.updates in states for spec in signature.outputs)
        is_plain = not uses_state and len(outputs) == len(signature.outputs)
        plain_outputs = tuple(spec.name for spec in outputs) if is_plain else None
        checker = InputChecker(signature, inputs, has_engines)
        return Interface(signature, inputs, outputs, used, uses_state, checker, plain_outputs)


def cast_inputs(specs: Sequence[TensorSpec], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments by input name, with each NumPy array cast to its input's dtype if that keeps its meaning.

    This suits sample files, which NumPy saves as float64 and int64 unless it is told otherwise.
    """
    by_name = {spec.name: spec for spec in specs}
    return {
        name: _cast(by_name[name], one) if isinstance(one, np.ndarray | np.generic) else one
        for name, one in _bind(by_name, args, kwargs).items()
    }


def joint_inputs(checkers: Sequence[InputChecker]) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for checker in checkers:
        specs |= {name: spec for name, spec in checker.specs.items() if name not in specs}
    return specs


def check_together(
    checkers: Sequence[InputChecker], args: Sequence[Any], kwargs: Mapping[str, Any], gpus: Sequence[Gpu | None]
) -> list[dict[str, Dense]]:
    """Return each checker's arrays. An object that was given once, or under two names, is one array for all."""
    given = _bind(joint_inputs(checkers), args, kwargs)
    checked = [
        checker.check((), {name: given[name] for name in checker.specs}, gpu)
        for checker, gpu in zip(checkers, gpus, strict=True)
    ]
    first: dict[object, Dense] = {}
    return [
        {name: first.setdefault((id(given[name]), type(array), array.dtype), array) for name, array in arrays.items()}
        for arrays in checked
    ]


def _bind(specs: Mapping[str, TensorSpec], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Match a call's arguments to the inputs, and return them in the order of `specs`."""
    if not args and len(kwargs) == len(specs) and kwargs.keys() == specs.keys():
        return {name: kwargs[name] for name in specs}
    given = dict(zip(specs, args))  # noqa: B905 (the keyword would double the time that this takes)
    if len(args) > len(specs):
        raise InputError(f"got {len(args)} inputs, but the model takes {_listing(specs)}")
    for name, value in kwargs.items():
        if name not in specs:
            raise InputError(f"there is no input named {name!r}; the model takes {_listing(specs)}")
        if name in given:
            raise InputError(f"input {name!r} is given both by position and by name")
        given[name] = value
    if len(given) < len(specs):
        missing = next(spec for name, spec in specs.items() if name not in given)
        raise InputError(f"input {missing.name!r} is missing; expected {str(missing).rpartition(': ')[2]}")
    return {name: given[name] for name in specs} if kwargs else given


def _listing(specs: Mapping[str, TensorSpec]) -> str:
    return f"{len(specs)}: {', '.join(specs)}" if specs else "none"


def _convert(spec: TensorSpec, dtype: np.dtype[Any], given: Any, gpu: Gpu | None) -> Dense:
    try:
        array = _read(given, gpu)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"input {spec.name!r} cannot be read as an array of {spec.dtype}: {error}") from error
    if isinstance(array, DeviceArray):
        return array
    # Python numbers have no width of their own, so they take the input's when it can hold them.
    if isinstance(given, list | tuple | int | float) and array.dtype.kind in "biuf":
        if _family(dtype) == "float" and array.dtype.kind == "f":
            return _cast(spec, array)
        with np.errstate(invalid="ignore"):
            narrowed = array.astype(dtype)
        if dtype.kind not in "biu" or (np.array_equal(narrowed, array) and (array.dtype.kind != "f" or not array.size)):
            return narrowed
    return array


def _read(given: Any, gpu: Gpu | None) -> Dense:
    """View a value as an array, sharing the memory of a torch tensor. Whoever has one has imported torch."""
    torch: Any = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(given, torch.Tensor)
    if gpu and (lent := borrowed(given.detach() if is_tensor else given, gpu)):
        return lent
    if not is_tensor:
        return np.asarray(given)
    if given.is_cuda:
        raise ValueError("it is on a GPU, but the model takes its inputs on the host")
    if given.dtype == torch.bfloat16:
        bits: Array = given.detach().view(torch.int16).numpy()
        return bits.view(numpy_dtype("bfloat16"))
    array: Array = given.detach().numpy()
    return array


def _cast(spec: TensorSpec, given: Array | np.generic) -> Array:
    """Cast an array to an input's dtype. Floats may be rounded, and any other value must stay as it is."""
    array, dtype = np.asarray(given), numpy_dtype(spec.dtype)
    old, new = _family(array.dtype), _family(dtype)
    is_default = array.dtype.name == "int64" or (array.dtype.name == "float64" and new != "bool")
    if array.dtype == dtype or not (old and new and (old == new or is_default)):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if old == new == "float":
            misfits = (np.isfinite(cast) != np.isfinite(array)) | (np.isnan(cast) != np.isnan(array))
        else:
            misfits = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if misfits.any():
        value = array[misfits][0]
        raise InputError(f"input {spec.name!r} has the {array.dtype} value {value}, which its {spec.dtype} cannot hold")
    return cast


def _family(dtype: np.dtype[Any]) -> str | None:
    """Return "bool", "int" or "float". NumPy's own `kind` does not know the floats of ml_dtypes."""
    return next((name for name in ("bool", "int", "float") if name in dtype.name), None)


def _may_overlap_itself(array: Array) -> bool:
    """Return whether elements may share memory. They cannot if each axis steps over all that lies inside it."""
    reach = array.itemsize
    for stride, size in () if array.flags.forc else sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _share_memory(one: Dense, other: Dense) -> bool:
    if isinstance(one, DeviceArray) or isinstance(other, DeviceArray):
        return may_share_memory(one, other)
    try:
        return np.shares_memory(one, other, max_work=_MOST_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _check_rank(spec: TensorSpec, array: Dense) -> None:
    if (rank := len(array.shape)) != len(spec.shape):
        expected = f"rank {len(spec.shape)} is expected: [{', '.join(map(str, spec.shape))}]"
        raise InputError(f"input {spec.name!r} has rank {rank}, with shape {list(array.shape)}, but {expected}")


def _is_writable(given: Any) -> bool:
    return isinstance(given, np.ndarray) and given.flags.writeable
