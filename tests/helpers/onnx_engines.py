"""The engines that a standard ONNX file is tested in, through the debugger's own drivers where it has one.

An engine has two methods. `version()` imports its library and gives the version, and `run(path, inputs)` takes the
inputs by position and gives a list of arrays.
"""

import base64
import json
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx

from tracemark.debugging.engines.engine import DRIVERS, Engine

SECONDS_A_PROCESS = 600


def import_openvino():
    """Import OpenVINO as its driver does, without the telemetry package."""
    return import_module("tracemark.debugging.engines.drivers.openvino").openvino


@dataclass(frozen=True)
class InThisProcess:
    path: Path

    @cached_property
    def _driver(self):
        return runpy.run_path(str(self.path))

    def version(self):
        return self._driver["VERSION"]

    def run(self, path, inputs):
        return [np.asarray(one) for one in self._driver["build"](str(path), *_named(path, inputs), "", 1)()]


ENGINES = {name: InThisProcess(DRIVERS / f"{name}.py") for name in ("onnxruntime", "openvino", "opencv")}
ENGINES["reference"] = InThisProcess(Path(__file__).with_name("onnx_reference.py"))


@dataclass(frozen=True)
class Apart:
    """One of `ENGINES` in a process of its own, which may crash, or belong to another environment."""

    name: str
    python: str = sys.executable

    def version(self):
        with self._engine() as engine:
            return engine.version

    def run(self, path, inputs):
        with self._engine() as engine:
            return list(engine.run(path, *_named(path, inputs)).values())

    def _engine(self):
        return Engine(ENGINES[self.name].path, 1, SECONDS_A_PROCESS, self.python)


@dataclass(frozen=True)
class Web:
    """`onnxruntime-web` on WebAssembly, under Node. `packages` is the `node_modules` folder that has it."""

    packages: Path

    def version(self):
        return json.loads((self.packages / "onnxruntime-web/package.json").read_text())["version"]

    def run(self, path, inputs):
        given = [[one.dtype.name, one.shape, base64.b64encode(one.tobytes()).decode()] for one in inputs]
        command = ["node", Path(__file__).with_name("onnxruntime_web.cjs"), path]
        said = _output_of(command, input=json.dumps(given), env=os.environ | {"NODE_PATH": str(self.packages)})
        return [np.frombuffer(base64.b64decode(data), dtype).reshape(shape) for dtype, shape, data in json.loads(said)]


def _output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_A_PROCESS, **options)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode}: {done.stderr[-300:]}")
    return done.stdout


def _named(path, arrays):
    """The inputs by name, and the names of the outputs."""
    graph = onnx.load(path, load_external_data=False).graph
    stored = {one.name for one in graph.initializer}
    names = [one.name for one in graph.input if one.name not in stored]
    inputs = {name: np.asarray(array, order="C") for name, array in zip(names, arrays, strict=True)}
    return inputs, [one.name for one in graph.output]
