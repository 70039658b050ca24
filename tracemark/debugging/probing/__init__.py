"""Runs an artifact one op at a time, so that `watching` and `comparing` can see every tensor.

`subject` defines what such a run yields, and `probe` implements it on ONNX Runtime.
"""
