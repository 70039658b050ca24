"""Stands in for the CUDA driver and TensorRT's runtime, to test the code that calls them where there is no GPU.

"Device" memory is the host's, and ONNX Runtime computes what a real plan would. It enforces the rules that NVIDIA
documents, and so says nothing of whether NVIDIA's libraries behave as documented.
"""

import ctypes
import threading
import time
from types import SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx as trt
from cuda.bindings import driver

from tracemark.backends.tensorrt import builder
from tracemark.debuginfo.node_names import build_id_in
from tracemark.formats.artifact import StoredGraph
from tracemark.runtime.onnxruntime.executor import EngineOptions, from_ort_value, start_session, to_ort_value

SUCCESS = driver.CUresult.CUDA_SUCCESS
ALIGNMENT = 256
TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16", "int32": "INT32", "int64": "INT64", "bool": "BOOL"}

graphs = {}
"""What each plan was built from, by build id."""


def remember_graphs(monkeypatch):
    """The builds themselves stay real."""

    def build_id_of(part, *arguments):
        build_id = real(part, *arguments)
        model = onnx.ModelProto.FromString(part.proto.SerializeToString())
        for name, weight in part.weights.items():
            model.graph.initializer.append(weight.header(name))
            model.graph.initializer[-1].raw_data = bytes(weight.read())
        graphs[build_id] = part.signature, model.SerializeToString()
        return build_id

    real = builder.build_id_of
    monkeypatch.setattr(builder, "build_id_of", build_id_of)


class Device:
    def __init__(self, monkeypatch):
        self.memory, self.streams, self.limit, self.failure = {}, set(), 1 << 30, None
        self._threads = threading.local()
        for name in (name for name in dir(self) if name.startswith("cu")):
            monkeypatch.setattr(driver, name, getattr(self, name))
        monkeypatch.setattr(trt, "Runtime", lambda logger: Runtime(self, logger))

    def check_current(self):
        assert getattr(self._threads, "depth", 0) > 0, "this thread has no current context"

    def check_inside(self, address, nbytes):
        self.check_current()
        assert nbytes <= self.memory[address].size - ALIGNMENT

    def cuInit(self, flags):
        return (SUCCESS,)

    def cuDeviceGet(self, ordinal):
        return SUCCESS, driver.CUdevice(ordinal)

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, driver.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self._threads.depth = getattr(self._threads, "depth", 0) + 1
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        self._threads.depth -= 1
        return SUCCESS, driver.CUcontext(1)

    def cuStreamCreate(self, flags):
        self.streams.add(handle := max(self.streams, default=8) + 1)
        return SUCCESS, driver.CUstream(handle)

    def cuStreamSynchronize(self, stream):
        assert stream in self.streams
        return (SUCCESS,)

    def cuStreamDestroy(self, stream):
        self.streams.remove(stream)
        return (SUCCESS,)

    def cuMemAlloc(self, nbytes):
        self.check_current()
        if not 0 < nbytes <= self.limit:
            return (
                driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY if nbytes else driver.CUresult.CUDA_ERROR_INVALID_VALUE,
                None,
            )
        block = np.full(nbytes + ALIGNMENT, 0xFF, np.uint8)
        self.memory[address := block.ctypes.data + -block.ctypes.data % ALIGNMENT] = block
        return SUCCESS, driver.CUdeviceptr(address)

    def cuMemFree(self, address):
        self.check_current()
        del self.memory[address]
        return (SUCCESS,)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self.check_inside(target, nbytes)
        ctypes.memmove(target, source, nbytes)
        return (SUCCESS,)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self.check_inside(source, nbytes)
        ctypes.memmove(target, source, nbytes)
        return (SUCCESS,)


class Runtime:
    def __init__(self, device, logger):
        self.device, self.logger = device, logger

    def deserialize_cuda_engine(self, plan):
        return None if self.fails() else Engine(self, *graphs[build_id_in(plan)])

    def fails(self):
        self.device.check_current()
        if self.device.failure:
            self.logger.log(trt.ILogger.ERROR, self.device.failure)
        return bool(self.device.failure)


class Engine:
    def __init__(self, runtime, signature, model):
        self.runtime, self.signature = runtime, signature
        self.session = start_session(StoredGraph(model, {}), EngineOptions(1, None))
        self.specs = {spec.name: spec for spec in (*signature.outputs, *signature.inputs)}
        self.on_host = {size.input for size in signature.sizes}
        self.num_io_tensors = len(self.specs)

    def get_tensor_name(self, index):
        return list(self.specs)[index]

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, TYPES[self.specs[name].dtype])

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if self.specs[name] in self.signature.inputs else trt.TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return trt.TensorLocation.HOST if name in self.on_host else trt.TensorLocation.DEVICE

    def get_tensor_shape(self, name):
        return trt.Dims([-1 if isinstance(size, str) else size for size in self.specs[name].shape])

    def create_execution_context(self):
        return Context(self)


class Context:
    """It treats every dynamic axis of an output as one that depends on the data."""

    def __init__(self, engine):
        self.engine, self.set = engine, SimpleNamespace(shapes={}, addresses={}, allocators={})
        self.get_tensor_shape = engine.get_tensor_shape

    def set_input_shape(self, name, shape):
        self.set.shapes[name] = shape
        return isinstance(shape, tuple | list | trt.Dims)

    def set_tensor_address(self, name, address):
        self.set.addresses[name] = address
        return address > 0 and address % ALIGNMENT == 0

    def set_output_allocator(self, name, allocator):
        self.set.allocators[name] = allocator
        return isinstance(allocator, trt.IOutputAllocator)

    def infer_shapes(self):
        return [spec.name for spec in self.engine.signature.inputs if spec.name not in self.set.shapes]

    def execute_async_v3(self, stream):
        if self.engine.runtime.fails():
            return False
        time.sleep(0.001)  # Lets another thread in, if nothing keeps it out.
        inputs = {spec.name: to_ort_value(self._read(spec)) for spec in self.engine.signature.inputs}
        results = map(from_ort_value, self.engine.session.run_with_ort_values(None, inputs))
        for spec, result in zip(self.engine.signature.outputs, results, strict=True):
            allocator = self.set.allocators[spec.name]
            if not (address := allocator.reallocate_output_async(spec.name, 0, result.nbytes or 1, ALIGNMENT, stream)):
                return False
            ctypes.memmove(address, result.tobytes(), result.nbytes)
            allocator.notify_shape(spec.name, trt.Dims(result.shape))
        return True

    def _read(self, spec):
        array, address = np.empty(self.set.shapes[spec.name], spec.dtype), self.set.addresses[spec.name]
        assert (address in self.engine.runtime.device.memory) != (spec.name in self.engine.on_host)
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array
