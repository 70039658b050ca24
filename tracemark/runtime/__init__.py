"""Loads and runs saved models. It needs NumPy and ONNX Runtime, and neither torch nor onnx."""

from tracemark.runtime.entry_points import EntryPoint, EntryPointGroup
from tracemark.runtime.gpu.arrays import DeviceArray
from tracemark.runtime.model import Model
from tracemark.runtime.session import Session
from tracemark.signatures.signature import TensorSpec
from tracemark.support.distributions import warn_of_clashing_onnxruntimes

__all__ = ["DeviceArray", "EntryPoint", "EntryPointGroup", "Model", "Session", "TensorSpec"]

warn_of_clashing_onnxruntimes()
