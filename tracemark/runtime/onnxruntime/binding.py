"""Gives arrays to ONNX Runtime and takes its results, on the host or in the memory of a provider's GPU."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from tracemark.formats.onnx.schema import DTYPES
from tracemark.runtime.gpu.arrays import DeviceArray, copied, memory_of, on_gpu
from tracemark.runtime.gpu.memory import Gpu, find_gpu
from tracemark.support.arrays import Array, numpy_dtype

GPU_PROVIDERS = dict.fromkeys(
    ("CUDAExecutionProvider", "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"), "cuda"
)
"""The providers that compute in the memory of an NVIDIA GPU, and ONNX Runtime's name for that memory."""

_ONNX_TYPES = {name: number for number, name in DTYPES.items()}


def to_ort_value(array: Array) -> ort.OrtValue:
    """Wrap an array for ONNX Runtime. The dtypes that NumPy lacks, such as bfloat16, cross as raw bits."""
    array = np.asarray(array, order="C")
    if array.dtype.type.__module__ == "ml_dtypes":
        onnx_type = _ONNX_TYPES[array.dtype.name]
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), onnx_type)
    return ort.OrtValue.ortvalue_from_numpy(array)


def from_ort_value(value: ort.OrtValue) -> Array:
    if value.element_type() != _ONNX_TYPES["bfloat16"]:
        return np.array(value.numpy())
    array = np.empty(value.shape(), numpy_dtype("bfloat16"))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


class GpuBinding:
    """Runs a session on arrays that are on its provider's GPU, and leaves the results there."""

    def __init__(self, session: ort.InferenceSession, provider: str) -> None:
        self._session = session
        self._outputs = [one.name for one in session.get_outputs()]
        self.gpu: Gpu = find_gpu(int(session.get_provider_options()[provider].get("device_id", 0)))
        self._device = GPU_PROVIDERS[provider], self.gpu.index

    @staticmethod
    def of(session: ort.InferenceSession) -> "GpuBinding | None":
        """Return a binding if the session has a provider for an NVIDIA GPU. It can fail as `find_gpu` does."""
        provider = next((name for name in session.get_providers() if name in GPU_PROVIDERS), None)
        return GpuBinding(session, provider) if provider else None

    def run(
        self,
        inputs: Mapping[str, Array | DeviceArray],
        control: ort.RunOptions | None,
        into: Mapping[str, DeviceArray],
    ) -> dict[str, DeviceArray]:
        """Write the outputs that `into` names to its arrays, and return the others."""
        gpu, binding = self.gpu, self._session.io_binding()
        fresh = [name for name in self._outputs if name not in into]
        # An array on the host is left to ONNX Runtime, which knows whether the GPU reads it at all.
        given = {
            name: on_gpu(gpu, one) if isinstance(one, DeviceArray) else to_ort_value(one)
            for name, one in inputs.items()
        }
        # Binding an input starts its copy, on a stream that the session's own does not wait for.
        with gpu.context.current():
            for name, one in given.items():
                if isinstance(one, DeviceArray):
                    binding.bind_input(name, *self._described(one))
                else:
                    binding.bind_ortvalue_input(name, one)
        for name in fresh:
            binding.bind_output(name, *self._device)
        for name, array in into.items():
            binding.bind_output(name, *self._described(array))
        gpu.context.synchronize()
        try:
            self._session.run_with_iobinding(binding, control)
        finally:
            # Even after a failure, no kernel may outlast the arrays that it uses.
            gpu.context.synchronize()
        # A result in ONNX Runtime's own memory would keep the session, and so the weights, after the model is closed.
        return {
            name: copied(DeviceArray(gpu, value.data_ptr(), tuple(value.shape()), _dtype_of(value), value))
            for name, value in zip(fresh, binding.get_outputs(), strict=False)
        }

    def _described(self, array: DeviceArray) -> tuple[object, ...]:
        return *self._device, _ONNX_TYPES[array.dtype.name], array.shape, memory_of(array).address


def _dtype_of(value: ort.OrtValue) -> np.dtype[Any]:
    return numpy_dtype(DTYPES[value.element_type()])
