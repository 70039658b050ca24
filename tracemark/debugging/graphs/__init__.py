"""Readers of ONNX graphs. Only `dataflow` imports onnx."""
