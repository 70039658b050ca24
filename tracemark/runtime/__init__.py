"""Loads and runs saved models. It needs NumPy and ONNX Runtime, and neither torch nor onnx."""

from tracemark.runtime.model import Model
from tracemark.runtime.session import EntryPoint, EntryPointGroup, Session
from tracemark.signatures.signature import TensorSpec

__all__ = ["EntryPoint", "EntryPointGroup", "Model", "Session", "TensorSpec"]
