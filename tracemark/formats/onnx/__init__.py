"""Reads and replaces ONNX files without the `onnx` package."""
