"""Builds an ONNX file with TensorRT for the shapes of its inputs, and runs it on the first GPU.

The device is a compute capability to build for, such as "89", which only the package `tensorrt_rtx` takes. That
package builds without a GPU. Running needs the package `cuda-bindings`.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

trt = import_module("tensorrt_rtx" if find_spec("tensorrt_rtx") else "tensorrt")

VERSION = trt.__version__

_ERRORS: list[str] = []


class _Logger(trt.ILogger):  # type: ignore[misc, name-defined]
    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.ERROR):
            _ERRORS.append(message)


_LOGGER = _Logger()


def build(path: str, inputs: dict[str, Any], outputs: list[str], device: str, threads: int) -> Callable[[], list[Any]]:
    _ERRORS.clear()
    builder = _require(trt.Builder(_LOGGER))
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if hasattr(trt.BuilderFlag, "STRICT_NANS"):
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    if device:
        config.num_compute_capabilities = 1
        _require(config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{device}"), 0))
    # Version 11 knows no other kind of network, and may drop the flag.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(_LOGGER, "")
    parser = trt.OnnxParser(network, _LOGGER)
    if not parser.parse(Path(path).read_bytes(), path):
        raise RuntimeError(_refusal(parser.get_error(0)))
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[inputs[tensor.name].ravel().tolist()] * 3)
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *[inputs[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    plan = _require(builder.build_serialized_network(network, config))
    return lambda: _run(plan, inputs, outputs)


def _refusal(error: Any) -> str:
    # Without a GPU, the parser may blame the driver, and only the log has the cause.
    cause = _ERRORS[0] if _ERRORS and "cudaError" in error.desc() else error.desc()
    return ": ".join(filter(None, (error.node_operator(), cause)))


def _run(plan: Any, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    with ExitStack() as held:
        gpu, runtime = _Gpu(held), trt.Runtime(_LOGGER)
        engine = _require(runtime.deserialize_cuda_engine(plan))
        context = _require(engine.create_execution_context())
        names = set(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        given = {name: np.asarray(inputs[name], _dtype(engine, name), "C") for name in names & inputs.keys()}
        results = {name: np.empty(tuple(engine.get_tensor_shape(name)), _dtype(engine, name)) for name in on_host}
        for name, array in given.items():
            _require(context.set_input_shape(name, array.shape))
            _require(context.set_tensor_address(name, array.ctypes.data if name in on_host else gpu.upload(array)))
        for name in outputs:
            if name in on_host:
                _require(context.set_tensor_address(name, results[name].ctypes.data))
            else:
                _require(context.set_output_allocator(name, gpu))
        _require(context.execute_async_v3(gpu.stream))
        gpu.call("cuStreamSynchronize", gpu.stream)
        for name in set(outputs) - on_host:
            shape = gpu.shapes.get(name, tuple(context.get_tensor_shape(name)))
            results[name] = gpu.download(name, shape, _dtype(engine, name))
        # Each must go before the one that made it.
        del context, engine, runtime
    return [results[name] for name in outputs]


class _Gpu(trt.IOutputAllocator):  # type: ignore[misc, name-defined]
    """The memory and the stream of one run, which last as long as `held`. TensorRT asks it for each output's memory."""

    def __init__(self, held: ExitStack) -> None:
        super().__init__()
        self._cuda, self._held = import_module("cuda.bindings.driver"), held
        self._addresses: dict[str, int] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent", self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", 0)))
        held.callback(self._cuda.cuCtxPopCurrent)
        self.stream = int(self.call("cuStreamCreate", 0))
        held.callback(self._cuda.cuStreamDestroy, self.stream)

    def call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._cuda, name)(*arguments)
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status.name}")
        return results[0] if results else None

    def upload(self, array: Any) -> int:
        address = self._allocate(array.nbytes)
        self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return address

    def download(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        array = np.empty(shape, dtype)
        if math.prod(shape):
            self.call("cuMemcpyDtoHAsync", array.ctypes.data, self._addresses[name], array.nbytes, self.stream)
            self.call("cuStreamSynchronize", self.stream)
        return array

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        self._addresses[tensor_name] = self._allocate(size)
        return self._addresses[tensor_name]

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self.shapes[tensor_name] = tuple(shape)

    def _allocate(self, nbytes: int) -> int:
        address = int(self.call("cuMemAlloc", max(nbytes, 1)))
        self._held.callback(self._cuda.cuMemFree, address)
        return address


def _dtype(engine: Any, name: str) -> Any:
    dtype = engine.get_tensor_dtype(name)
    return "V2" if dtype.name == "BF16" else trt.nptype(dtype)


def _require(result: Any) -> Any:
    """Return the result of a call. If that is None or False, raise what TensorRT has logged."""
    if result is None or result is False:
        raise RuntimeError(_ERRORS[0] if _ERRORS else "TensorRT gave no reason")
    return result
