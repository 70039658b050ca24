"""Reads and writes DLPack capsules, in which array libraries lend each other memory.

NumPy makes each capsule, and its producer releases it, so this module only reads and sets fields. No library does the
rest. NumPy takes no GPU memory. ONNX Runtime 1.24 refuses bool, and has no flag for memory that is read-only. NVIDIA's
cuda-core needs a newer cuda-bindings than some builds of torch allow.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracemark.support.arrays import numpy_dtype

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
"""Kinds of device."""

_VERSION = 1, 0
_READ_ONLY, _IS_COPIED = 1, 2
_DTYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
}
_CODES = {name: code for (code, _), name in _DTYPES.items()}

# Prototypes of our own, since those of `ctypes.pythonapi` are shared with every other module.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """`DLTensor`, with its two inner structures spelled out. It is also the start of a `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True, slots=True)
class Loan:
    """Another library's array, whose memory is valid for as long as this exists."""

    capsule: object
    """It is never marked as used, so it calls the producer's deleter when it is collected."""
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_writable: bool


def borrow(array: Any, stream: int) -> Loan:
    """Borrow a contiguous array, or raise a BufferError. Its producer makes `stream` wait until it is computed."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:
        capsule = array.__dlpack__(stream=stream)  # The specification's way to meet a producer from before version 1.
    tensor, versioned = _opened(capsule)
    # A capsule from before version 1 has no flags. JAX gives those, and its arrays must never change.
    is_writable = versioned is not None and not versioned.flags & (_READ_ONLY | _IS_COPIED)
    if tensor.lanes != 1 or (dtype := _DTYPES.get((tensor.code, tensor.bits))) is None:
        raise BufferError(f"no model takes DLPack's dtype {tensor.code} with {tensor.lanes} x {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and 0 not in shape:
        strides = tensor.strides[: tensor.ndim]
        if any(size > 1 and one != dense for size, one, dense in zip(shape, strides, _strides(shape), strict=True)):
            raise BufferError(
                f"an array on a GPU must be contiguous, and this one has shape {list(shape)} and strides {strides}"
            )
    return Loan(capsule, (tensor.data or 0) + tensor.byte_offset, shape, numpy_dtype(dtype), is_writable)


def lend(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    is_copy: bool,
) -> object:
    """Return a capsule for a contiguous array, which keeps `owner` alive until its consumer is done with it."""
    # The stand-in repeats one element on the host, so that printing it, as a debugger might, reads no GPU memory.
    element = _Element(dtype.itemsize)
    element.owner = owner
    stand_in = np.ndarray(shape, f"u{dtype.itemsize}", element, strides=[0] * len(shape))
    is_versioned = max_version is not None and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = stand_in.__dlpack__(max_version=max_version) if is_versioned else stand_in.__dlpack__()
    tensor, versioned = _opened(capsule)
    if versioned and is_copy:
        versioned.flags |= _IS_COPIED
    tensor.data, tensor.byte_offset, tensor.code = address, 0, _CODES[dtype.name]
    tensor.device_type, tensor.device_id = device
    for axis, stride in enumerate(_strides(shape) if tensor.strides else ()):
        tensor.strides[axis] = stride
    return capsule


class _Element(bytearray):
    owner: object


def _opened(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    """Return a capsule's tensor, and the structure around it if that has a version and flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise BufferError("its __dlpack__ gave no unused DLPack capsule")
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.major != _VERSION[0]:
        raise BufferError(f"it is in version {managed.major} of DLPack, and only version {_VERSION[0]} is known")
    return managed.tensor, managed


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
