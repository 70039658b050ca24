"""Makes every call to TensorRT's runtime, in the same way for tensorrt_rtx and for tensorrt 10 and 11."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from tracemark.errors import ExecutionError
from tracemark.runtime.tensorrt.cuda import DeviceBuffer, Gpu
from tracemark.support.arrays import Array, numpy_dtype

_listening = threading.local()

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_ALIGNMENT = 256


class LoadedEngine:
    """A plan on the GPU, with one execution context, so it takes one call at a time. Close it even if `load` fails."""

    def __init__(self, trt: Any, gpu: Gpu) -> None:
        self._trt, self._gpu = trt, gpu
        self._stream = 0
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        self._inputs: dict[str, np.dtype[Any]] = {}
        self._outputs: dict[str, np.dtype[Any]] = {}
        self._on_device: dict[str, DeviceBuffer] = {}
        self._on_host: dict[str, Array] = {}
        self._aliases: dict[str, str] = {}
        self._notified: dict[str, tuple[int, ...]] = {}
        self._allocator = _output_allocator(trt, self._on_device, self._notified)

    def load(self, plan: memoryview) -> None:
        with self._gpu.current():
            if hasattr(self._trt, "init_libnvinfer_plugins"):
                self._trt.init_libnvinfer_plugins(logger(self._trt), "")
            self._runtime = self._trt.Runtime(logger(self._trt))
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            _require(self._engine is not None, "the plan was refused")
            self._context = self._engine.create_execution_context()
            _require(self._context is not None, "no execution context could be made")
            self._stream = self._gpu.new_stream()
            for index in range(self._engine.num_io_tensors):
                self._prepare(self._engine.get_tensor_name(index))

    @property
    def input_names(self) -> set[str]:
        return set(self._inputs)

    @property
    def output_names(self) -> set[str]:
        return set(self._outputs)

    def _prepare(self, name: str) -> None:
        trt, engine = self._trt, self._engine
        kind = engine.get_tensor_dtype(name).name
        _require(kind in _DTYPES, f"{name!r} has the type {kind}, which no array has")
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        dtype = (self._inputs if is_input else self._outputs).setdefault(name, numpy_dtype(_DTYPES[kind]))
        if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
            # A shape tensor. Its own shape is fixed.
            self._on_host[name] = _aligned(tuple(engine.get_tensor_shape(name)), dtype)
        elif not is_input and (shared := getattr(engine, "get_aliased_input_tensor", lambda name: None)(name)):
            self._aliases[name] = shared
        else:
            self._on_device[name] = DeviceBuffer(self._gpu, self._stream)
            _require(is_input or self._context.set_output_allocator(name, self._allocator), f"{name!r} was refused")

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arrays = {name: np.asarray(inputs[name], dtype, order="C") for name, dtype in self._inputs.items()}
        outputs: dict[str, Array] = {}
        with self._gpu.current():
            try:
                self._bind(arrays)
                _require(self._context.execute_async_v3(self._stream), "the engine did not start")
                for name in self._outputs.keys() - self._on_host.keys():
                    outputs[name] = np.empty(self._shape_of(name), self._outputs[name])
                    self._on_device[self._aliases.get(name, name)].download(outputs[name])
            finally:
                self._gpu.call("cuStreamSynchronize", self._stream)
        return outputs | {name: array.copy() for name, array in self._on_host.items() if name in self._outputs}

    def _bind(self, arrays: Mapping[str, Array]) -> None:
        addresses = {name: array.ctypes.data for name, array in self._on_host.items()}
        for name, array in arrays.items():
            _require(self._context.set_input_shape(name, array.shape), f"the shape of {name!r} was refused")
            if name in self._on_host:
                self._on_host[name][...] = array
            else:
                addresses[name] = self._on_device[name].upload(array)
        addresses |= {name: addresses[shared] for name, shared in self._aliases.items()}
        for name, address in addresses.items():
            _require(self._context.set_tensor_address(name, address), f"the address of {name!r} was refused")
        try:
            unset = self._context.infer_shapes()
        except RuntimeError as error:
            raise ExecutionError("the inputs' shapes do not fit the engine's layers") from error
        _require(not unset, f"the engine still lacks {', '.join(unset)}")

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Return an output's shape. The context gives -1 for an axis that depends on the data; the allocator knows."""
        shape = tuple(self._context.get_tensor_shape(name))
        _require(-1 not in shape or name in self._notified, f"the engine gave no shape for {name!r}")
        return self._notified[name] if -1 in shape else shape

    def close(self) -> None:
        # After a fault in a kernel every call fails, and the memory goes only with the process.
        with suppress(ExecutionError), self._gpu.current():
            # Each must go before the one that made it.
            self._context = None
            self._engine = None
            self._runtime = None
            for buffer in self._on_device.values():
                buffer.free()
            if stream := self._stream:
                self._stream = 0
                self._gpu.call("cuStreamDestroy", stream)


@contextmanager
def logged_errors() -> Iterator[list[str]]:
    """Collect the errors that TensorRT logs on this thread, which is the only place where it says why a call failed."""
    messages: list[str] = []
    _listening.messages = messages
    try:
        yield messages
    finally:
        del _listening.messages


@cache
def logger(trt: Any) -> Any:
    """Return the one logger of the process, since TensorRT keeps the first that it is given."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _log(message)

    return Logger()


def _log(message: str) -> None:
    getattr(_listening, "messages", []).append(message)


def _output_allocator(trt: Any, buffers: Mapping[str, DeviceBuffer], shapes: dict[str, tuple[int, ...]]) -> Any:
    """Return a callback that gives each output its buffer and notes its shape, which may depend on the data."""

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


def _require(succeeded: object, failure: str) -> None:
    if not succeeded:
        raise ExecutionError(failure)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % _ALIGNMENT)
