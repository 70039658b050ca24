"""Stands in for the CUDA driver and TensorRT's runtime, to test the code that calls them where there is no GPU.

"Device" memory is the host's, and ONNX Runtime computes what a real plan would. Its CPU provider plays the CUDA one,
with real IO binding. Work on a stream is done only when something waits for it, so a missing wait gives a wrong result.
It enforces the rules that NVIDIA documents, and so says nothing of whether NVIDIA's libraries behave as documented.
"""

import ctypes
import sys
import threading
import time
from collections import deque
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from weakref import WeakValueDictionary, ref

import numpy as np
import onnx
import onnxruntime as ort
import platformdirs
import tensorrt_rtx as trt
import torch
from cuda.bindings import driver

from tracemark.backends.tensorrt import builder
from tracemark.debuginfo.node_names import build_id_in
from tracemark.formats.artifact import StoredGraph
from tracemark.runtime.gpu import cuda, memory
from tracemark.runtime.onnxruntime.binding import GPU_PROVIDERS, from_ort_value, to_ort_value
from tracemark.runtime.onnxruntime.executor import EngineOptions, start_session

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


class Traffic:
    """The size in bytes of each copy between the host and a GPU, simulated or real, that the runtime asks for."""

    def __init__(self, monkeypatch):
        self.up, self.down = [], []
        call, bind = cuda.Context.call, ort.IOBinding.bind_ortvalue_input

        def counted_call(context, name, *arguments):
            if name in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"):
                (self.up if "HtoD" in name else self.down).append(arguments[2])
            return call(context, name, *arguments)

        def counted_bind(binding, name, value):
            self.up.append(value.tensor_size_in_bytes())
            bind(binding, name, value)

        monkeypatch.setattr(cuda.Context, "call", counted_call)
        monkeypatch.setattr(ort.IOBinding, "bind_ortvalue_input", counted_bind)

    def take(self):
        """The copies up and down since this was last called, each sorted."""
        copies, self.up, self.down = (sorted(self.up), sorted(self.down)), [], []
        return copies


class Device:
    CUresult, CUstream_flags = driver.CUresult, driver.CUstream_flags

    def __init__(self, monkeypatch):
        self.memory, self.streams, self.limit, self.failure = {}, {}, 1 << 30, None
        self.name, self.allocations, self.compiled = b"Simulated", 0, []
        self._scratch = TemporaryDirectory()
        self.cache_folder = Path(self._scratch.name)
        self.aliases = {}
        """The input that an engine writes an output over, by the names of the engine and the output."""
        self.foreign_work = deque()
        """What another library has queued on a stream of its own."""
        self._threads, self._handles, self._lock = threading.local(), count(9), threading.RLock()
        self._monkeypatch, self._foreign = monkeypatch, {}
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda *names, **options: self.cache_folder)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", self)
        monkeypatch.setattr(memory, "_IN_USE", WeakValueDictionary())
        monkeypatch.setattr(trt, "Runtime", lambda logger: Runtime(self, logger))

    def provider(self):
        """From now on the CPU provider computes in this device's memory."""
        self._monkeypatch.setitem(GPU_PROVIDERS, "CPUExecutionProvider", "cpu")
        data_ptr = ort.OrtValue.data_ptr

        def noted(value):
            self._foreign[data_ptr(value)] = value.tensor_size_in_bytes()
            return data_ptr(value)

        self._monkeypatch.setattr(ort.OrtValue, "data_ptr", noted)
        return "CPUExecutionProvider"

    def array(self, tensor, offset=0, **options):
        """Another library's array, with the tensor's values and strides, `offset` bytes past an aligned address."""
        size = tensor.untyped_storage().nbytes()
        block = torch.full((size + offset + ALIGNMENT,), 0x7F, dtype=torch.uint8)
        start = -block.data_ptr() % ALIGNMENT + offset
        self._foreign[block.data_ptr() + start] = size
        elements = block[start : start + size].view(tensor.dtype)
        values = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).clone()
        self.foreign_work.append(lambda: elements.copy_(values))
        return ForeignArray(self, elements.as_strided(tensor.shape, tensor.stride()), **options)

    def tensor(self, array, **options):
        """What `torch.from_dlpack` gives on a GPU. It is torch's own consumer, and is told that this is the CPU."""
        assert array.__dlpack_device__() == (2, 0)
        capsule = array.__dlpack__(stream=1, **{"max_version": (1, 0)} | options)
        assert relabel(capsule, 1, 0) == (2, 0)
        return torch.from_dlpack(capsule)

    def finish(self, work):
        with self._lock:
            while work:
                work.popleft()()

    def check_current(self):
        assert getattr(self._threads, "depth", 0) > 0, "this thread has no current context"

    def holds(self, address, nbytes):
        own = {start: block.size - ALIGNMENT for start, block in list(self.memory.items())}
        sizes = [*own.items(), *self._foreign.copy().items()]
        return any(start <= address and address + nbytes <= start + size for start, size in sizes)

    def queue(self, stream, nbytes, addresses, work):
        def checked():
            assert all(self.holds(address, nbytes) for address in addresses), "this is not the device's memory"
            work()

        self.check_current()
        self.streams[stream].append(checked)
        return (SUCCESS,)

    def cuInit(self, flags):
        return (SUCCESS,)

    def cuDeviceGet(self, ordinal):
        return SUCCESS, driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return SUCCESS, self.name.ljust(length, b"\0")

    def cuDriverGetVersion(self):
        return SUCCESS, 13020

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, driver.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self._threads.depth = getattr(self._threads, "depth", 0) + 1
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        self._threads.depth -= 1
        return SUCCESS, driver.CUcontext(1)

    def cuCtxSynchronize(self):
        self.check_current()
        for work in (self.foreign_work, *self.streams.values()):
            self.finish(work)
        return (SUCCESS,)

    def cuStreamCreate(self, flags):
        self.check_current()
        self.streams[handle := next(self._handles)] = deque()
        return SUCCESS, driver.CUstream(handle)

    def cuStreamSynchronize(self, stream):
        self.finish(self.streams[stream])
        return (SUCCESS,)

    def cuStreamDestroy(self, stream):
        self.finish(self.streams.pop(stream))
        return (SUCCESS,)

    def cuMemAlloc(self, nbytes):
        self.check_current()
        if not 0 < nbytes <= self.limit:
            return (
                driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY if nbytes else driver.CUresult.CUDA_ERROR_INVALID_VALUE,
                None,
            )
        self.allocations += 1
        block = np.full(nbytes + ALIGNMENT, 0xFF, np.uint8)
        self.memory[address := block.ctypes.data + -block.ctypes.data % ALIGNMENT] = block
        return SUCCESS, driver.CUdeviceptr(address)

    def cuMemFree(self, address):
        self.check_current()
        del self.memory[address]
        return (SUCCESS,)

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        return self.queue(stream, nbytes, [target], lambda: ctypes.memmove(target, source, nbytes))

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        return self.queue(stream, nbytes, [source], lambda: ctypes.memmove(target, source, nbytes))

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        return self.queue(stream, nbytes, [target, source], lambda: ctypes.memmove(target, source, nbytes))

    def cuMemsetD8Async(self, target, value, nbytes, stream):
        return self.queue(stream, nbytes, [target], lambda: ctypes.memset(target, value, nbytes))


class ForeignArray:
    """An array that is still being computed. Its capsules are torch's own, and are told that they are on a GPU."""

    def __init__(self, device, tensor, index=0, versioned=True):
        self.device, self.tensor, self.index, self.versioned = device, tensor, index, versioned

    def __dlpack_device__(self):
        return 2, self.index

    def __dlpack__(self, *, stream, **options):
        if options and not self.versioned:
            raise TypeError("__dlpack__() got an unexpected keyword argument")
        device = self.device
        if stream in device.streams:
            device.streams[stream].append(lambda: device.finish(device.foreign_work))
        relabel(capsule := self.tensor.__dlpack__(**options), 2, self.index)
        return capsule

    def cpu(self):
        self.device.finish(self.device.foreign_work)
        return self.tensor.clone()


def relabel(capsule, *device):
    """Sets the device of a DLPack capsule, at the offset that dlpack.h gives it, and returns the one that it had."""
    name = b"dltensor_versioned" if "versioned" in repr(capsule) else b"dltensor"
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    fields = (ctypes.c_int32 * 2).from_address(start + (8 if name == b"dltensor" else 40))
    before, fields[:] = tuple(fields), device
    return before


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

    def get_aliased_input_tensor(self, name):
        return self.runtime.device.aliases.get((self.signature.name, name))

    def create_runtime_config(self):
        return RuntimeConfig(self.runtime)

    def create_execution_context(self, config):
        return Context(self, config.cache)


class RuntimeConfig:
    def __init__(self, runtime):
        self.runtime, self.cache = runtime, None

    def create_runtime_cache(self):
        return RuntimeCache(self.runtime)

    def set_runtime_cache(self, cache):
        self.cache = ref(cache)  # TensorRT does not own it.
        return True


class RuntimeCache:
    """It holds the names of kernels, after that of the GPU which they are for."""

    def __init__(self, runtime):
        self.runtime, self.kernels = runtime, set()

    def need(self, kernel):
        if kernel not in self.kernels:
            self.kernels.add(kernel)
            self.runtime.device.compiled.append(kernel)

    def serialize(self):
        return bytearray(b"\n".join([self.runtime.device.name, *sorted(one.encode() for one in self.kernels)]))

    def deserialize(self, blob):
        self.runtime.device.check_current()
        name, *kernels = bytes(blob).split(b"\n")
        if name != self.runtime.device.name:
            self.runtime.logger.log(trt.ILogger.ERROR, "the runtime cache is not compatible")
            return False
        self.kernels |= {one.decode() for one in kernels}
        return True


class Context:
    """It treats every dynamic axis of an output as one that depends on the data."""

    def __init__(self, engine, cache):
        self.engine, self.set = engine, SimpleNamespace(shapes={}, addresses={}, allocators={})
        self.get_tensor_shape, self.cache = engine.get_tensor_shape, cache
        cache().need("for any shape")

    def set_input_shape(self, name, shape):
        self.set.shapes[name] = shape
        return isinstance(shape, tuple | list | trt.Dims)

    def set_tensor_address(self, name, address):
        self.set.addresses[name] = address
        return (address > 0 or name in self.set.allocators) and address % ALIGNMENT == 0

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
        self.cache().need(f"for {list(self.set.shapes.values())}")
        for spec, result in zip(self.engine.signature.outputs, results, strict=True):
            if not (address := self.set.addresses.get(spec.name)):
                allocator = self.set.allocators[spec.name]
                address = allocator.reallocate_output_async(spec.name, 0, result.nbytes or 1, ALIGNMENT, stream)
                if not address:
                    return False
                allocator.notify_shape(spec.name, trt.Dims(result.shape))
            write = partial(ctypes.memmove, address, result.tobytes(), result.nbytes)
            self.engine.runtime.device.queue(stream, result.nbytes, [address], write)
        return True

    def _read(self, spec):
        array, address = np.empty(self.set.shapes[spec.name], spec.dtype), self.set.addresses[spec.name]
        assert spec.name in self.engine.on_host or self.engine.runtime.device.holds(address, array.nbytes)
        assert spec.name not in self.engine.on_host or address not in self.engine.runtime.device.memory
        ctypes.memmove(array.ctypes.data, address, array.nbytes)
        return array
