"""Turns lowered IR into ONNX nodes."""
