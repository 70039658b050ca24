"""Runs one part of an artifact on ONNX Runtime."""
