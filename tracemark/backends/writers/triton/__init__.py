"""Writes a build as a model repository for NVIDIA's Triton Inference Server."""
