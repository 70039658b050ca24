"""Makes the few calls to the CUDA driver that running an engine takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from tracemark.errors import ExecutionError
from tracemark.support.arrays import Array


class Gpu:
    """The first visible device. Its primary context, which TensorRT and torch use too, is never released."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self.call("cuInit", 0)
        self._context = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", 0))

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function of the driver, and return its result if it has one. Raise an ExecutionError if it fails."""
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise ExecutionError(f"{name} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the device's context current on this thread, since a call may come from any."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def new_stream(self) -> int:
        return int(self.call("cuStreamCreate", int(self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


@cache
def find_gpu() -> Gpu:
    """Return the GPU, or raise an ExecutionError that says what this machine lacks."""
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ExecutionError("the package cuda-bindings, through which a GPU is reached, is not installed") from error
    try:
        return Gpu(driver)
    except (RuntimeError, OSError) as error:
        raise ExecutionError("this machine has no NVIDIA driver") from error
    except ExecutionError as error:
        raise ExecutionError(f"no GPU can be used ({error})") from error


class DeviceBuffer:
    """Memory that grows to the largest size asked of it. Its address is aligned to 256 bytes, as TensorRT wants."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._capacity = self.address = 0

    def reserve(self, nbytes: int) -> int:
        # Even an empty tensor needs an address of its own.
        if (nbytes := max(nbytes, 1)) > self._capacity:
            self.free()
            self.address, self._capacity = int(self._gpu.call("cuMemAlloc", nbytes)), nbytes
        return self.address

    def upload(self, array: Array) -> int:
        """Start copying a contiguous array, which must live until the stream is synchronised. Return the address."""
        self.reserve(array.nbytes)
        if array.size:
            self._gpu.call("cuMemcpyHtoDAsync", self.address, array.ctypes.data, array.nbytes, self._stream)
        return self.address

    def download(self, array: Array) -> None:
        if array.nbytes > self._capacity:
            raise ExecutionError(f"an output of {array.nbytes:,} bytes was given only {self._capacity:,}")
        if array.size:
            self._gpu.call("cuMemcpyDtoHAsync", array.ctypes.data, self.address, array.nbytes, self._stream)

    def free(self) -> None:
        address, self.address, self._capacity = self.address, 0, 0
        if address:
            self._gpu.call("cuMemFree", address)
