"""The engines that a standard ONNX file is tested in.

An engine has two methods. `version()` imports its library and gives the version, and `run(path, inputs)` gives a list
of arrays. This file itself needs only NumPy, so that `Apart` can run it in an environment that has just one engine.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SECONDS_A_PROCESS = 600


def import_openvino():
    """Import OpenVINO without its telemetry package, through which it would report the import and each conversion."""
    sys.modules["openvino_telemetry"] = None  # so importing it fails, and OpenVINO uses a stub that does nothing
    import openvino

    return openvino


class OnnxRuntime:
    def version(self):
        import onnxruntime

        return onnxruntime.__version__

    def run(self, path, inputs):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        return session.run(None, _named(session.get_inputs(), inputs))


class OpenVino:
    def version(self):
        return import_openvino().__version__.partition("-")[0]

    def run(self, path, inputs):
        # Without the hint, it computes in bfloat16 on a processor that has that.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        model = import_openvino().Core().compile_model(str(path), "CPU", settings)
        named = _named(_graph(path).input, inputs)
        kept = {name for one in model.inputs for name in one.names}  # it drops the inputs that nothing reads
        results = model({name: array for name, array in named.items() if name in kept})
        return [results[index] for index in range(len(model.outputs))]


class OpenCv:
    def version(self):
        import cv2

        return cv2.__version__

    def run(self, path, inputs):
        import cv2

        cv2.setNumThreads(1)
        graph, network = _graph(path), cv2.dnn.readNetFromONNX(str(path))
        for name, array in _named(graph.input, inputs).items():
            network.setInput(array, name)
        return list(network.forward([one.name for one in graph.output]))


class Reference:
    def version(self):
        import onnx.reference.ops

        return onnx.__version__

    def run(self, path, inputs):
        import onnx.reference

        model = onnx.load(path)
        with np.errstate(all="ignore"):
            results = onnx.reference.ReferenceEvaluator(model).run(None, _named(model.graph.input, inputs))
        return [np.asarray(one) for one in results]


ENGINES = {"onnxruntime": OnnxRuntime(), "openvino": OpenVino(), "opencv": OpenCv(), "reference": Reference()}


@dataclass(frozen=True)
class Apart:
    """One of `ENGINES` in a process of its own, which may crash, or belong to another environment."""

    name: str
    python: str = sys.executable

    def version(self):
        return _output_of([self.python, "-P", __file__, self.name]).strip()

    def run(self, path, inputs):
        with tempfile.TemporaryDirectory() as folder:
            np.savez(arrays := Path(folder, "arrays.npz"), *inputs)
            _output_of([self.python, "-P", __file__, self.name, path, arrays])
            return _read_arrays(arrays)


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


def _graph(path):
    import onnx

    return onnx.load(path, load_external_data=False).graph


def _named(declared, arrays):
    return dict(zip([one.name for one in declared], arrays, strict=True))


def _read_arrays(path):
    with np.load(path) as stored:
        return list(stored.values())


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name]:
            print(ENGINES[name].version())
        case [name, model_path, arrays_path]:
            np.savez(arrays_path, *ENGINES[name].run(model_path, _read_arrays(arrays_path)))
