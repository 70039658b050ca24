"""Makes the few calls to the CUDA driver that keeping arrays on a GPU takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tracemark.errors import ExecutionError

_LONGEST_NAME = 256


class Context:
    """The primary context of one GPU, which TensorRT, ONNX Runtime and torch use too. It is never released."""

    def __init__(self, driver: Any, index: int) -> None:
        self._driver, self.index = driver, index
        self.call("cuInit", 0)
        self._device = self.call("cuDeviceGet", index)
        self._handle = self.call("cuDevicePrimaryCtxRetain", self._device)

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function of the driver, and return its result if it has one. Raise an ExecutionError if it fails."""
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise ExecutionError(f"{name} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, since a call may come from any."""
        self.call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    @property
    def device_name(self) -> str:
        name: bytes = self.call("cuDeviceGetName", _LONGEST_NAME, self._device)
        return name.partition(b"\0")[0].decode(errors="replace")

    @property
    def cuda_version(self) -> tuple[int, int]:
        """The newest version of CUDA that the driver supports."""
        major, rest = divmod(self.call("cuDriverGetVersion"), 1000)
        return major, rest // 10

    def new_stream(self) -> int:
        with self.current():
            return int(self.call("cuStreamCreate", int(self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def synchronize(self) -> None:
        """Wait for the work on every stream of the GPU, including those of other libraries."""
        with self.current():
            self.call("cuCtxSynchronize")


def open_context(index: int) -> Context:
    """Return the context of the visible GPU of this index, or raise an ExecutionError that says what is lacking."""
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ExecutionError("the package cuda-bindings, through which a GPU is reached, is not installed") from error
    try:
        return Context(driver, index)
    except (RuntimeError, OSError) as error:
        raise ExecutionError("this machine has no NVIDIA driver") from error
    except ExecutionError as error:
        raise ExecutionError(f"no GPU can be used ({error})") from error
