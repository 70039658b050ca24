"""The options of saves that build TensorRT engines, and the building of engines from ONNX files."""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.backends.tensorrt.pipeline import ComponentResult, PipelineError, build_engines
    from tracemark.backends.tensorrt.settings import Profiles, Settings

__all__ = ["ComponentResult", "PipelineError", "Profiles", "Settings", "build_engines"]
