"""The engines that a standard ONNX file is tested in. Each takes a path and input arrays, and returns the outputs.

This file imports only NumPy until an engine is called, so it also runs in an environment that has just one engine.
There, `python onnx_engines.py ENGINE MODEL INPUTS OUTPUTS` reads and writes the arrays as `.npz` files.
"""

import sys

import numpy as np


def import_openvino():
    """Import OpenVINO without its telemetry package, through which it would report the import and each conversion."""
    sys.modules["openvino_telemetry"] = None  # so importing it fails, and OpenVINO uses a stub that does nothing
    import openvino

    return openvino


def run_onnxruntime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return session.run(None, _named(session.get_inputs(), inputs))


def run_openvino(path, inputs):
    # Without the hint, it computes in bfloat16 on a processor that has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = import_openvino().Core().compile_model(str(path), "CPU", settings)
    # It drops the inputs that nothing reads.
    named = _named(_graph(path).input, inputs)
    results = model({port: named[min(port.names & named.keys())] for port in model.inputs})
    return [results[index] for index in range(len(model.outputs))]


def run_opencv(path, inputs):
    import cv2

    cv2.setNumThreads(1)
    graph, network = _graph(path), cv2.dnn.readNetFromONNX(str(path))
    for name, array in _named(graph.input, inputs).items():
        network.setInput(array, name)
    return list(network.forward([one.name for one in graph.output]))


def run_reference(path, inputs):
    import onnx.reference

    model = onnx.load(path)
    with np.errstate(all="ignore"):
        results = onnx.reference.ReferenceEvaluator(model).run(None, _named(model.graph.input, inputs))
    return [np.asarray(one) for one in results]


def _graph(path):
    import onnx

    return onnx.load(path, load_external_data=False).graph


def _named(declared, arrays):
    return dict(zip([one.name for one in declared], arrays, strict=True))


ENGINES = {"onnxruntime": run_onnxruntime, "openvino": run_openvino, "opencv": run_opencv, "reference": run_reference}

if __name__ == "__main__":
    engine, model_path, inputs_path, outputs_path = sys.argv[1:]
    np.savez(outputs_path, *ENGINES[engine](model_path, list(np.load(inputs_path).values())))
