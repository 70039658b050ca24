"""Runs an ONNX file on ONNX Runtime. The device is an execution provider, such as "cuda"."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

VERSION = ort.__version__

_BFLOAT16 = 16
_FATAL_ONLY = 4
# By default, CUDA rounds the factors of a float32 product to 10 bits.
_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}


def build(
    path: str, inputs: dict[str, Any], outputs: list[str], device: str, threads: int, optimize: bool = True
) -> Callable[[], list[Any]]:
    settings, provider = ort.SessionOptions(), _provider(device or "cpu")
    settings.intra_op_num_threads, settings.log_severity_level = threads, _FATAL_ONLY
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, settings, [(provider, _OPTIONS.get(provider, {}))], enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} cannot start, as happens when its device, driver or libraries are missing")
    values = {name: _to_value(array) for name, array in inputs.items()}
    return lambda: [_to_array(value) for value in session.run_with_ort_values(outputs, values)]


def _provider(name: str) -> str:
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if provider.lower() in (name.lower(), f"{name.lower()}executionprovider"):
            return provider
    raise RuntimeError(f"the provider {name!r} is not available; this ONNX Runtime has {', '.join(available)}")


def _to_value(array: Any) -> ort.OrtValue:
    if array.dtype == "V2":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: ort.OrtValue) -> Any:
    if value.element_type() != _BFLOAT16:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, "V2").reshape(value.shape())
