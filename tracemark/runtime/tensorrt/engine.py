"""Makes every call to TensorRT's runtime, in the same way for tensorrt_rtx and for tensorrt 10 and 11."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from tracemark.errors import ExecutionError
from tracemark.runtime.gpu.arrays import DeviceArray, copied, memory_of, on_gpu
from tracemark.runtime.gpu.memory import ALIGNMENT, Allocation, Gpu
from tracemark.runtime.states import Dense
from tracemark.runtime.tensorrt.library import RTX
from tracemark.runtime.tensorrt.runtime_cache import RuntimeCache, cache_name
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


class LoadedEngine:
    """A plan on the GPU, with one execution context, so it takes one call at a time. Close it even if `load` fails."""

    def __init__(self, trt: Any, gpu: Gpu) -> None:
        self._trt, self._gpu = trt, gpu
        self._stream = 0
        self._runtime: Any = None
        self._engine: Any = None
        self._context: Any = None
        self._kernels: RuntimeCache | None = None
        self._inputs: dict[str, np.dtype[Any]] = {}
        self._outputs: dict[str, np.dtype[Any]] = {}
        self._on_host: dict[str, Array] = {}
        self._aliases: dict[str, str] = {}
        self._notified: dict[str, tuple[int, ...]] = {}
        self._allocated: dict[str, Allocation] = {}
        self._allocator = _output_allocator(trt, gpu, self._allocated, self._notified)

    def load(self, plan: memoryview) -> None:
        with self._gpu.context.current():
            if hasattr(self._trt, "init_libnvinfer_plugins"):
                self._trt.init_libnvinfer_plugins(logger(self._trt), "")
            self._runtime = self._trt.Runtime(logger(self._trt))
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            _require(self._engine is not None, "the plan was refused")
            if self._trt.__name__ == RTX:
                # What TensorRT says of a cache that it refuses must not be taken for the cause of a later failure.
                with logged_errors():
                    self._kernels = RuntimeCache(self._engine, cache_name(self._trt, self._gpu.context, plan))
                self._context = self._engine.create_execution_context(self._kernels.config)
            else:
                self._context = self._engine.create_execution_context()
            _require(self._context is not None, "no execution context could be made")
            self._stream = self._gpu.context.new_stream()
            for index in range(self._engine.num_io_tensors):
                self._prepare(self._engine.get_tensor_name(index))
            if self._kernels:
                self._kernels.save()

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
        elif not is_input:
            _require(self._context.set_output_allocator(name, self._allocator), f"{name!r} was refused")

    def run(self, inputs: Mapping[str, Dense]) -> dict[str, Dense]:
        """Return new arrays, which are on the GPU except for shape tensors. No input is written to."""
        context = self._gpu.context
        given = {name: self._placed(name, inputs[name]) for name in self._inputs if name not in self._on_host}
        with context.current():
            try:
                self._bind(inputs, given)
                # A borrowed input is ready only for that stream.
                context.call("cuStreamSynchronize", self._gpu.stream)
                try:
                    _require(self._context.execute_async_v3(self._stream), "the engine did not start")
                finally:
                    context.call("cuStreamSynchronize", self._stream)
                return {name: self._result(name, given) for name in self._outputs}
            finally:
                self._allocated.clear()

    def _placed(self, name: str, array: Dense) -> DeviceArray:
        if array.dtype != self._inputs[name]:
            array = np.asarray(array, self._inputs[name])
        placed = on_gpu(self._gpu, array)
        # An output overwrites the input that it aliases, which the caller, or the state after a failure, still needs.
        return copied(placed) if placed is array and name in self._aliases.values() else placed

    def _result(self, name: str, given: Mapping[str, DeviceArray]) -> Dense:
        if name in self._on_host:
            return self._on_host[name].copy()
        if name in self._aliases:
            return given[self._aliases[name]]
        shape, dtype = self._shape_of(name), self._outputs[name]
        nbytes = math.prod(shape) * dtype.itemsize
        _require(name in self._allocated or not nbytes, f"the engine asked for no memory for {name!r}")
        allocation = self._allocated.get(name) or self._gpu.allocate(0)
        _require(nbytes <= allocation.block.size, f"the engine asked for too little memory for {name!r}")
        return DeviceArray(self._gpu, allocation.block.address, shape, dtype, allocation)

    def _bind(self, inputs: Mapping[str, Dense], given: Mapping[str, DeviceArray]) -> None:
        addresses = {name: array.ctypes.data for name, array in self._on_host.items()}
        addresses |= {name: memory_of(array).address for name, array in given.items()}
        for name in self._inputs:
            _require(self._context.set_input_shape(name, inputs[name].shape), f"the shape of {name!r} was refused")
            if name in self._on_host:
                self._on_host[name][...] = np.asarray(inputs[name])
        addresses |= {name: addresses[shared] for name, shared in self._aliases.items()}
        for name, address in addresses.items():
            _require(self._context.set_tensor_address(name, address), f"the address of {name!r} was refused")
        try:
            unset = self._context.infer_shapes()
        except RuntimeError as error:
            raise ExecutionError("the inputs' shapes do not fit the engine's layers") from error
        _require(not unset, f"the engine still lacks {', '.join(unset)}")
        for name in self._outputs.keys() - addresses.keys():
            # A null address has TensorRT ask the allocator, once the data has told it the size.
            shape, address = tuple(self._context.get_tensor_shape(name)), 0
            if -1 not in shape:
                self._allocated[name] = self._gpu.allocate(math.prod(shape) * self._outputs[name].itemsize)
                address = self._allocated[name].block.address
            _require(self._context.set_tensor_address(name, address), f"the address of {name!r} was refused")

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Return an output's shape. The context gives -1 for an axis that depends on the data; the allocator knows."""
        shape = tuple(self._context.get_tensor_shape(name))
        _require(-1 not in shape or name in self._notified, f"the engine gave no shape for {name!r}")
        return self._notified[name] if -1 in shape else shape

    def close(self) -> None:
        # After a fault in a kernel every call fails, and the memory goes only with the process.
        with suppress(ExecutionError), self._gpu.context.current():
            # Each must go before the one that made it.
            self._context = None
            if self._kernels:
                self._kernels.save()  # Calls have had kernels compiled for their shapes.
            self._kernels = None
            self._engine = None
            self._runtime = None
            if stream := self._stream:
                self._stream = 0
                self._gpu.context.call("cuStreamDestroy", stream)
            self._gpu.pool.trim()


@contextmanager
def logged_errors() -> Iterator[list[str]]:
    """Collect the errors that TensorRT logs on this thread, which is the only place where it says why a call failed."""
    messages: list[str] = []
    outer, _listening.messages = getattr(_listening, "messages", None), messages
    try:
        yield messages
    finally:
        _listening.messages = outer


@cache
def logger(trt: Any) -> Any:
    """Return the one logger of the process, since TensorRT keeps the first that it is given."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _log(message)

    return Logger()


def _log(message: str) -> None:
    if (messages := getattr(_listening, "messages", None)) is not None:
        messages.append(message)


def _output_allocator(trt: Any, gpu: Gpu, allocated: dict[str, Allocation], shapes: dict[str, tuple[int, ...]]) -> Any:
    """Return a callback that gives memory to an output whose size depends on the data, and notes its shape."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            try:
                if tensor_name not in allocated or allocated[tensor_name].block.size < size:
                    allocated[tensor_name] = self.gpu.allocate(size)
                return allocated[tensor_name].block.address
            except ExecutionError as error:
                # The bindings would print an exception and drop it. A null address fails the run.
                _log(str(error))
                return 0

        def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            shapes[tensor_name] = tuple(shape)

    allocator = Allocator()
    allocator.gpu = gpu  # The class, which only the collector frees, must not keep the GPU's memory.
    return allocator


def _require(succeeded: object, failure: str) -> None:
    if not succeeded:
        raise ExecutionError(failure)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % ALIGNMENT)
