"""Runs one part of an artifact as a TensorRT engine."""
