"""Shows the fault that README.txt describes, and exits with 0 once it is gone. It needs only NumPy and the engine."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).absolute().parent
MASKED = -1e4
"""Values up to this are the fill of a mask, and say nothing of the size of the others."""


def numbers(array: Any) -> Any:
    """Return the array in a type that NumPy computes with. Pairs of bytes are bfloat16, the upper half of a float32."""
    array = np.asarray(array)
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if array.dtype == "V2" else array


def error_of(expected: Any, found: Any, atol: float, averaged: bool) -> float:
    """Return the share of integers that differ, or the error of floats in relation to their size."""
    if expected.size != found.size or (expected.ndim and expected.shape != found.shape):
        return np.inf
    if expected.dtype.kind in "biu":
        return float(np.mean(expected != found))
    expected, found = (one.astype(np.float64).ravel() for one in (expected, found))
    is_equal = (expected == found) | np.isnan(expected) & np.isnan(found)
    errors = np.where(
        is_equal, 0, np.maximum(np.nan_to_num(abs(found - expected), nan=np.inf, posinf=np.inf) - atol, 0)
    )
    sizes = np.where(np.isfinite(expected) & (expected > MASKED), abs(expected), 0)
    usual = np.sqrt(np.mean(sizes**2)) or 1
    return float(np.sqrt(np.mean(errors**2)) / usual if averaged else np.max(errors / (sizes + usual)))


def main() -> int:
    fault = json.loads((HERE / "fault.json").read_text(encoding="utf-8"))
    model, inputs_file = str(HERE / "model.onnx"), str(HERE / "inputs.npz")
    if fault["fault"] == "test":
        if missing := [name for name in fault["files"] if not Path(name).is_file()]:
            print(f"the test needs {missing[0]!r}, so run this script from the directory that has it", file=sys.stderr)
            return 2
        return subprocess.run([*fault["command"], model, inputs_file]).returncode
    with np.load(inputs_file) as stored:
        inputs = dict(stored)
    build = runpy.run_path(str(HERE / "driver.py"))["build"]
    run = build(model, inputs, fault["outputs"], fault["device"], fault["threads"])
    outputs = {} if fault["fault"] == "build" else dict(zip(fault["outputs"], run(), strict=True))
    if "tensor" not in fault:
        print("it did not fail")
        return 0
    found = numbers(outputs[fault["tensor"]])
    print(f"{fault['tensor']!r} is\n{found}")
    if fault["fault"] == "nan":
        print(f"at {fault['index']} it has {(value := found[tuple(fault['index'])])}")
        return int(not np.isfinite(value).all())
    expected = numbers(np.load(HERE / "expected.npy"))
    with np.errstate(all="ignore"):
        error = error_of(expected, found, fault["atol"], fault["averaged"])
    print(f"and should be\n{expected}\nthe error is {error:.3g}, and the tolerance {fault['tolerance']:.3g}")
    return int(not error <= fault["tolerance"])


if __name__ == "__main__":
    sys.exit(main())
