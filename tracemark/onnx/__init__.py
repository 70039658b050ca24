"""An exporter that takes the arguments of `torch.onnx.export`, so that a script can switch by changing one word."""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.onnx.exporter import export
    from tracemark.onnx.onnx_program import ONNXProgram

__all__ = ["ONNXProgram", "export"]
