"""Reads and writes the tensors of the Open Inference Protocol, as JSON and in its binary extension."""

import json
import math
from itertools import accumulate, chain
from operator import mul
from typing import Annotated, Any

import msgspec
import numpy as np

from tracemark.formats.datatypes import DATATYPES
from tracemark.serving.failures import Refused
from tracemark.signatures.signature import TensorSpec
from tracemark.support.arrays import Array, numpy_dtype
from tracemark.support.limits import MOST_AXES

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_ELEMENTS = {"b": list[bool], "i": list[int], "u": list[int]}
"""By NumPy's kind, what the values must be. Those of any other kind are floats."""

Count = Annotated[int, msgspec.Meta(ge=0)]


class Parameters(msgspec.Struct, frozen=True):
    """Those of a tensor. The protocol allows any, but to ignore these two would give a wrong answer."""

    shared_memory_region: object = None
    classification: object = None

    def __post_init__(self) -> None:
        for name in Parameters.__struct_fields__:
            if getattr(self, name):
                raise ValueError(f"{name} is not supported")


class InputParameters(Parameters, frozen=True):
    binary_data_size: Count | None = None


class Input(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    shape: Annotated[list[Count], msgspec.Meta(max_length=MOST_AXES)]
    datatype: str
    parameters: InputParameters | None = None
    data: list[Any] | None = None


def datatype_of(name: str, dtype: str) -> str:
    if dtype not in DATATYPES:
        raise Refused(f"{name!r} has the dtype {dtype}, which the Open Inference Protocol lacks")
    return DATATYPES[dtype]


def described(spec: TensorSpec) -> dict[str, Any]:
    """Return a tensor's metadata, in which a dynamic size is -1."""
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": datatype_of(spec.name, spec.dtype), "shape": shape}


def read_inputs(inputs: list[Input], binary: memoryview) -> dict[str, Array]:
    """Return the arrays by name. `binary` has the bytes of those that have no `data`, one after another."""
    arrays, start = {}, 0
    for one in inputs:
        if one.name in arrays:
            raise Refused(f"input {one.name!r:.80} is given twice")
        size = one.parameters.binary_data_size if one.parameters else None
        try:
            arrays[one.name] = _array(one, None if size is None else binary[start : (start := start + size)])
        except (ValueError, ArithmeticError, msgspec.ValidationError) as error:
            raise Refused(f"input {one.name!r:.80} cannot be read as {one.datatype:.20}: {error}") from None
    if start != len(binary):
        raise Refused(f"{len(binary):,} bytes follow the JSON, but its inputs' binary_data_size add up to {start:,}")
    return arrays


def written_output(name: str, array: Array, as_binary: bool) -> tuple[dict[str, Any], bytes]:
    """Return an output's JSON, and the bytes that are to follow the JSON of all."""
    head = {"name": name, "datatype": datatype_of(name, array.dtype.name), "shape": array.shape}
    if as_binary:
        return head | {"parameters": {"binary_data_size": array.nbytes}}, array.tobytes()
    values = array.ravel().tolist()
    # JSON has no NaN or Infinity. Triton writes them as Python does, where msgspec would write null.
    return head | {"data": values if np.isfinite(array).all() else msgspec.Raw(json.dumps(values))}, b""


def _array(given: Input, binary: memoryview | None) -> Array:
    if given.datatype not in _DTYPES:
        raise ValueError(f"the datatypes are {', '.join(_DTYPES)}")
    dtype, count = numpy_dtype(_DTYPES[given.datatype]), math.prod(given.shape)
    if binary is not None and given.data is None:
        if len(binary) != count * dtype.itemsize:
            raise ValueError(f"it has {len(binary):,} bytes, but {given.shape} takes {count * dtype.itemsize:,}")
        # Kernels count on a bool being 0 or 1.
        array = np.frombuffer(binary, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(binary, dtype)
    elif binary is None and given.data is not None:
        flat, nesting = _flattened(given.data)
        values = msgspec.convert(flat, _ELEMENTS.get(dtype.kind, list[float]))
        if len(values) != count:
            raise ValueError(f"it has {len(values):,} values, but {given.shape} takes {count:,}")
        # Lists may merge axes. If they cut across one, the caller has the axes in another order.
        if count and not set(accumulate(nesting, mul)) <= {1, *accumulate(given.shape, mul)}:
            raise ValueError(f"its lists have the shape {nesting!s:.100}, and not {given.shape}")
        with np.errstate(over="raise"):
            array = np.array(values, dtype)
    else:
        raise ValueError("it needs either data or the parameter binary_data_size")
    return array.reshape(given.shape)


def _flattened(data: list[Any]) -> tuple[list[Any], list[int]]:
    """Return the values in nested lists, and the shape that those have."""
    nesting = [len(data)]
    while data and isinstance(data[0], list):
        if not all(isinstance(row, list) and len(row) == len(data[0]) for row in data):
            raise ValueError("its rows differ in length")
        nesting.append(len(data[0]))
        data = list(chain.from_iterable(data))
    return data, nesting
