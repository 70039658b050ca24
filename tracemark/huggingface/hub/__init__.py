"""Writes a model as a hub folder: the layout that sentence-transformers, Optimum, transformers.js and ONNX Runtime
GenAI read."""
