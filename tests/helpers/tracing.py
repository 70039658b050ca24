"""What the tests of explain and profile share."""

import inspect
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime as ort


def line_with(mark):
    """The number of the line, in the calling file, that ends with the comment `# mark`."""
    lines = Path(inspect.currentframe().f_back.f_code.co_filename).read_text(encoding="utf-8").splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
    return number


def save_traced(model, path):
    """Saves an ONNX model as if torch.onnx.export had made node n, counted from 1, from line n of model.py."""
    for number, node in enumerate(model.graph.node, 1):
        node.name = node.name or f"{node.op_type}_{number}"
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "model.py", line {number}, in forward')
    onnx.save(model, path)
    return path


def production_profile(path, inputs, runs=3, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    """The file that a plain ONNX Runtime session writes."""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path)
    options.intra_op_num_threads, options.graph_optimization_level = 1, level
    session = ort.InferenceSession(path, options)
    for _ in range(runs):
        session.run(None, inputs)
    return Path(session.end_profiling())


def saved_to_split(program, path):
    """Saves a small model as if calls cost it little, so that the runtime runs a padded batch as groups of rows."""
    entry = program._module.entry_points["main"]
    entry.rows = replace(entry.rows, call_cost=20)
    program.save_asset(path)
    return path
