"""An array on a GPU, and the copies that make, move and grow one.

Every function here, and every executor, waits for its work on the GPU before it returns. So an array that the runtime
made is complete, and any stream may read it. One that is borrowed is complete for `Gpu.stream`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tracemark.runtime.gpu import dlpack
from tracemark.runtime.gpu.memory import ALIGNMENT, Allocation, Gpu
from tracemark.support.arrays import Array


@dataclass(frozen=True, slots=True)
class Memory:
    """A range of a GPU's memory, and what keeps it valid."""

    gpu: Gpu
    address: int
    nbytes: int
    owner: object


class DeviceArray:
    """A contiguous array on a GPU, which a call returns if one of its inputs was on the GPU.

    `torch.from_dlpack`, `cupy.from_dlpack` and `jax.numpy.from_dlpack` take it without a copy, and `numpy.asarray`
    copies it to the host. It can also be the input of another call. It stays valid after its model is closed.
    """

    __slots__ = ("_memory", "dtype", "shape")

    def __init__(self, gpu: Gpu, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> None:
        self._memory = Memory(gpu, address, math.prod(shape) * dtype.itemsize, owner)
        self.shape = shape
        """The size of each axis."""
        self.dtype = dtype
        """The NumPy dtype of the elements."""

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on GPU {self._memory.gpu.index})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot be read on the host without a copy")
        array, memory = np.empty(self.shape, self.dtype), self._memory
        if memory.nbytes:
            memory.gpu.copy("cuMemcpyDtoHAsync", (array.ctypes.data, memory.address, memory.nbytes))
        return np.asarray(array, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._memory.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Lend the array through DLPack. It is complete already, so the consumer's `stream` has nothing to wait for."""
        device = self.__dlpack_device__()
        if dl_device == (dlpack.CPU, 0) and copy is not False:
            array = np.asarray(self)
            return dlpack.lend(array, array.ctypes.data, self.shape, self.dtype, dl_device, max_version, True)
        if dl_device not in (None, device):
            raise BufferError(f"{self} cannot be lent to the DLPack device {dl_device}")
        memory = (copied(self) if copy else self)._memory
        if isinstance(memory.owner, Allocation):
            memory.owner.block.is_exported = True
        return dlpack.lend(memory, memory.address, self.shape, self.dtype, device, max_version, bool(copy))


def memory_of(array: DeviceArray) -> Memory:
    return array._memory


def borrowed(given: Any, gpu: Gpu) -> DeviceArray | None:
    """View an array of any library without a copy, or return None if it is not on a GPU."""
    kind, index = given.__dlpack_device__() if hasattr(given, "__dlpack_device__") else (dlpack.CPU, 0)
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return None
    if index != gpu.index:
        raise BufferError(f"it is on GPU {index}, but the model runs on GPU {gpu.index}")
    with gpu.context.current():
        loan = dlpack.borrow(given, gpu.stream)
    return DeviceArray(gpu, loan.address, loan.shape, loan.dtype, loan)


def is_writable(array: DeviceArray) -> bool:
    owner = array._memory.owner
    return not isinstance(owner, dlpack.Loan) or owner.is_writable


def bounds(array: Array | DeviceArray) -> tuple[int, int]:
    """Return the addresses at which an array starts and ends. CUDA gives the host and its GPUs one space of them."""
    if isinstance(array, DeviceArray):
        return array._memory.address, array._memory.address + array._memory.nbytes
    return byte_bounds(array)


def may_share_memory(one: Array | DeviceArray, other: Array | DeviceArray) -> bool:
    """Return whether the bounds of two arrays overlap. For two arrays on a GPU, that means that they share elements."""
    starts, ends = zip(bounds(one), bounds(other), strict=True)
    return max(starts) < min(ends)


def empty(gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
    allocation = gpu.allocate(math.prod(shape) * dtype.itemsize)
    return DeviceArray(gpu, allocation.block.address, shape, dtype, allocation)


def copy_to(target: Array | DeviceArray, source: Array | DeviceArray) -> None:
    """Fill an array from one of the same shape, wherever either is."""
    if not isinstance(target, DeviceArray):
        np.copyto(target, np.asarray(source))
        return
    into = target._memory
    if not into.nbytes:
        return
    if isinstance(source, DeviceArray) and source._memory.gpu.index == into.gpu.index:
        into.gpu.copy("cuMemcpyDtoDAsync", (into.address, source._memory.address, into.nbytes))
    else:
        array = np.asarray(source, target.dtype, order="C")
        into.gpu.copy("cuMemcpyHtoDAsync", (into.address, array.ctypes.data, into.nbytes))


def copied(array: DeviceArray) -> DeviceArray:
    return _copied_to(array._memory.gpu, array)


def on_gpu(gpu: Gpu, array: Array | DeviceArray) -> DeviceArray:
    """Return the array on this GPU, at an address that any kernel takes. It is copied only if it is not there yet."""
    if isinstance(array, DeviceArray):
        memory = array._memory
        if memory.gpu.index == gpu.index and memory.address and memory.address % ALIGNMENT == 0:
            return array
    return _copied_to(gpu, array)


def resized(array: DeviceArray, axis: int, size: int) -> DeviceArray:
    """Return a copy in which one axis is cut to this size, or padded to it with zeros."""
    source, (*outer, old), inner = array._memory, array.shape[: axis + 1], array.shape[axis + 1 :]
    result = empty(source.gpu, (*outer, size, *inner), array.dtype)
    target, step = result._memory, math.prod(inner) * array.dtype.itemsize
    if size > old and target.nbytes:
        source.gpu.copy("cuMemsetD8Async", (target.address, 0, target.nbytes))
    if kept := min(old, size) * step:
        # The driver's two-dimensional copy may refuse rows whose distance it did not choose itself.
        rows = range(math.prod(outer))
        copies = ((target.address + row * size * step, source.address + row * old * step, kept) for row in rows)
        source.gpu.copy("cuMemcpyDtoDAsync", *copies)
    return result


def _copied_to(gpu: Gpu, array: Array | DeviceArray) -> DeviceArray:
    copy_to(result := empty(gpu, array.shape, array.dtype), array)
    return result
