"""The objects through which TensorRT calls back while it runs an engine. Their base classes are the library's."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from tracemark.errors import ExecutionError
from tracemark.runtime.tensorrt.cuda import DeviceBuffer

_listening = threading.local()


@contextmanager
def logged_errors() -> Iterator[list[str]]:
    """What TensorRT logs on this thread, which is the only place where it says why a call failed."""
    messages: list[str] = []
    _listening.messages = messages
    try:
        yield messages
    finally:
        del _listening.messages


def _log(message: str) -> None:
    getattr(_listening, "messages", []).append(message)


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the whole process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _log(message)

    return Logger()


def output_allocator(trt: Any, buffers: Mapping[str, DeviceBuffer], shapes: dict[str, tuple[int, ...]]) -> Any:
    """Gives each output its buffer, and notes its shape, which may be known only once the data is."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return buffers[tensor_name].reserve(size)
            except ExecutionError as error:
                # The bindings would print an exception and drop it. A null address fails the run.
                _log(str(error))
                return 0

        def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            shapes[tensor_name] = tuple(shape)

    return Allocator()
