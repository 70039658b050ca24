"""Runs an ONNX file on an *engine*, which here is any program that runs such files.

Each module of `drivers` adapts one engine. `engine` is what the debugger calls, and `worker` is the process in which
it keeps the driver, since an engine may crash or hang.
"""
