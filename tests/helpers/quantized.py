"""Saves a model that is already quantised for each target, and looks at what the targets make of it."""

from collections import Counter

import onnx
import onnxruntime as ort
import torch

from tests.helpers.parity import arrays, assert_same, run_onnx


def fused_kinds(path):
    """How many nodes of each kind are left once ONNX Runtime has optimised the file."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".fused.onnx"))
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    ort.InferenceSession(str(path), options)
    return written_kinds(options.optimized_model_filepath)


def written_kinds(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def weight_dtypes(path, elements):
    """The dtypes of the stored tensors that have at least so many elements."""
    stored = [one for one in onnx.load(path).graph.initializer if torch.Size(one.dims).numel() >= elements]
    return {onnx.TensorProto.DataType.Name(one.data_type).lower() for one in stored}


def saved(program, model, trials, folder, target="standard", opset=None, **tolerance):
    """The path of a valid file for the target, which has eager's results on ONNX Runtime."""
    path = folder / f"{target}{opset or ''}.onnx"
    program.save_onnx(path, target=target, opset=opset)
    onnx.checker.check_model(path, full_check=True)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # ONNX Runtime's integer kernels saturate on the signed codes that TensorRT takes.
    options.add_session_config_entry("session.disable_quant_qdq", str(int(target == "tensorrt")))
    session = ort.InferenceSession(str(path), options)
    for trial in trials:
        with torch.no_grad():
            assert_same(run_onnx(session, arrays(trial)), arrays(model(*trial)), **tolerance, where=path.name)
    return path
