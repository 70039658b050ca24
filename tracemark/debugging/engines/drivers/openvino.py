"""Runs an ONNX file on OpenVINO. The device is one of its own, such as "GPU"."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

# OpenVINO would report its import and each conversion through this package. Without it, it uses a stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
openvino = import_module("openvino")

VERSION = openvino.__version__.partition("-")[0]


def build(path: str, inputs: dict[str, Any], outputs: list[str], device: str, threads: int) -> Callable[[], list[Any]]:
    device = device.upper() or "CPU"
    # Without the hint, it computes in 16 bits where the processor has them.
    settings = {"INFERENCE_PRECISION_HINT": "f32"} | ({"INFERENCE_NUM_THREADS": threads} if device == "CPU" else {})
    model = openvino.Core().compile_model(path, device, settings)
    # It drops the inputs that nothing reads, and can give an input the names of other tensors too.
    given = {port: inputs[name] for port in model.inputs for name in port.names if name in inputs}
    return lambda: list(model(given).to_tuple())
