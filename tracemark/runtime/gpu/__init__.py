"""Keeps arrays in the memory of an NVIDIA GPU, for ONNX Runtime and TensorRT alike."""
