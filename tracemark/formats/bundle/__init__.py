"""Reads and writes bundles, TensorRT plans and folders of engines."""
