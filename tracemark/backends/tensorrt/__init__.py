"""Builds TensorRT engines from a program (`saving`) or from a folder of ONNX files (`pipeline`).

Both use `builder`, which turns one ONNX graph into a plan, the serialised form of an engine. Only `saving`,
`containers`, `checks`, `fallback` and `inner_sizes` know the IR. The others take any ONNX, and need no torch.
"""
