"""Builds TensorRT engines.

Only `saving`, `containers`, `fallback` and `inner_sizes` know of the IR; the rest takes any ONNX.
"""
