"""Chooses the version of ONNX's operator set that a graph is written in."""

from tracemark.backends.onnx.emitters.foreign import least_opset
from tracemark.backends.onnx.emitters.quantization import QUANTIZATION_OPSET
from tracemark.backends.onnx.versions import OLDEST_OPSET
from tracemark.backends.targets.kernel_dtypes import BFLOAT16_OPSET
from tracemark.backends.targets.quantized_models import needs_newer_forms
from tracemark.backends.targets.tensorrt import is_meant_for_bfloat16
from tracemark.ir import Module

OPSETS = range(OLDEST_OPSET, 29)
_DEFAULT_OPSET = 20
"""The newest opset that ONNX Runtime 1.17 reads. TensorRT reads it too."""


def default_opset(module: Module, target: str = "standard") -> int:
    """Return the opset to compile for by default: the usual one, or a later one if a precision or a node needs it."""
    needed = [_DEFAULT_OPSET]
    for op in module.walk():
        if op.kind in ("quantized_linear", "quantized_gather") or (op.kind == "dequantize" and needs_newer_forms(op)):
            needed.append(QUANTIZATION_OPSET)
        if op.kind == "onnx_node":
            needed.append(least_opset(op))
        if target == "tensorrt" and is_meant_for_bfloat16(op):
            needed.append(BFLOAT16_OPSET)
    return max(needed)
