"""ONNX Runtime's NumPy interface lacks bfloat16, so those tensors cross as raw bits."""

import ctypes

import numpy as np
import onnxruntime as ort

from tracemark.runtime.inputs import Array, numpy_dtype

_ONNX_BFLOAT16 = 16


def to_ort_value(array: Array) -> ort.OrtValue:
    array = np.asarray(array, order="C")
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def from_ort_value(value: ort.OrtValue) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), numpy_dtype("bfloat16"))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
