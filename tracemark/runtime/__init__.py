"""Loads and runs assets. Needs NumPy and ONNX Runtime, and neither torch nor onnx."""

from tracemark.formats.signature import TensorSpec
from tracemark.runtime.model import Model
from tracemark.runtime.session import EntryPoint, EntryPointGroup, Session

__all__ = ["EntryPoint", "EntryPointGroup", "Model", "Session", "TensorSpec"]
