"""Runs an ONNX file on the `dnn` module of OpenCV, on the CPU."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

cv2 = import_module("cv2")

VERSION = cv2.__version__


def build(path: str, inputs: dict[str, Any], outputs: list[str], device: str, threads: int) -> Callable[[], list[Any]]:
    if device.lower() not in ("", "cpu"):
        raise RuntimeError(f"its only device is the CPU, not {device!r}")
    cv2.setNumThreads(threads or -1)
    network = cv2.dnn.readNetFromONNX(path)

    def run() -> list[Any]:
        for name, array in inputs.items():
            network.setInput(array, name)
        results = list(network.forward(outputs))
        if absent := [name for name, array in zip(outputs, results, strict=True) if array is None]:
            raise RuntimeError(f"it gives nothing for the output {absent[0]!r}")
        return results

    return run
