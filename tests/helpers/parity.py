"""Checks that a function or module gives eager's results in the interpreter, in ONNX Runtime and as an asset."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import tracemark
from tracemark.debugging import read_debug_infos
from tracemark.ir import interpreter
from tracemark.runtime import Model

DYNAMIC = Dim.DYNAMIC


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def cloned(tree):
    return tree_map_only(torch.Tensor, torch.clone, tree)


def arrays(tree):
    leaves = [torch.as_tensor(leaf) for leaf in tree_leaves(tree) if leaf is not None]
    return [leaf.detach().resolve_conj().resolve_neg().numpy().copy(order="C") for leaf in leaves]


def input_arrays(tree):
    """The tensors alone: other arguments are baked in by the export."""
    return arrays([leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)])


def dynamic_shapes(dynamic):
    return tuple(dict.fromkeys(axes, DYNAMIC) or None for axes in dynamic)


def export(model, args, dynamic=None, **options):
    """`model` is a module or a function. `dynamic` has each argument's dynamic axes, as in `[(0, 2), ()]`."""
    shapes = dynamic and dynamic_shapes(dynamic)
    if isinstance(model, torch.nn.Module):
        return tracemark.export(model, cloned(args), dynamic_shapes=shapes, **options)
    return tracemark.export(Function(model), cloned(args), dynamic_shapes=shapes and (shapes,), **options)


def convert(model, args, dynamic=None):
    return tracemark.Converter().add_exported_program(export(model, args, dynamic)).convert()


def onnx_session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run_onnx(session, given):
    return session.run(None, dict(zip([one.name for one in session.get_inputs()], given, strict=True)))


def run_rows_alone(model):
    """Have a loaded model split every batch into single rows, which tests the proof. Returns whether it has one."""
    groupings = [pipeline.grouping for pipeline in model._pipelines.values() if pipeline.grouping]
    for grouping in groupings:
        grouping._call_cost, grouping._least_size = 0, 1
    return bool(groupings)


def assert_same(got, want, rtol=1e-4, atol=1e-5, where=""):
    assert [(one.dtype, one.shape) for one in got] == [(one.dtype, one.shape) for one in want], where
    for actual, expected in zip(got, want, strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=where)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=where)


def onnx_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from onnx_nodes(attribute.g)


def assert_fully_traced(path):
    """Every node of an ONNX file has a record, and every origin a real location that is not an absolute path."""
    (record,) = read_debug_infos(path)
    nodes = onnx_nodes(onnx.load(path, load_external_data=False).graph)
    assert sorted((op.name, op.kind, op.outputs) for op in record.operations) == sorted(
        (node.name, node.op_type, tuple(node.output)) for node in nodes
    )
    for op in record.operations:
        assert len(op.source_locations) == len(op.origins) > 0, op
        assert all(origin.torch_op and origin.module_class for origin in op.origins), op
        assert all(one.line > 0 and not one.file_name.startswith("/") for one in op.source_locations), op


def assert_matches(model, *trials, dynamic=None, opset=20, **tolerance):
    """Export on the first trial, a tuple of arguments, and compare all of them with eager. Returns the program."""
    program = convert(model, trials[0], dynamic)
    assert_program_matches(program, model, trials, opset, **tolerance)
    return program


def assert_program_matches(program, model, trials, opset=20, **tolerance):
    """For a program without state. Inputs that it writes to are compared as well."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        program.save_onnx(path, opset=opset)
        program.save_asset(path.with_suffix(".tmk"))
        onnx.checker.check_model(path, full_check=True)
        assert_fully_traced(path)
        session, asset = onnx_session(path), Model.open(path.with_suffix(".tmk"), threads=1)
    wanted = []
    for trial in trials:
        eager_inputs = cloned(trial)
        with torch.no_grad():
            want = arrays(model(*eager_inputs))
        tensors = [torch.from_numpy(one) for one in input_arrays(trial)]
        interpreted = interpreter.run(program._module.entry_points["main"].graph, tensors)
        assert_same(arrays(interpreted)[: len(want)], want, **tolerance, where="the interpreter")
        assert_same(run_onnx(session, input_arrays(trial))[: len(want)], want, **tolerance, where="ONNX")
        given = input_arrays(trial)
        got = list(asset.run(*given).values())
        assert_same(got + given, want + input_arrays(eager_inputs), **tolerance, where="the asset")
        wanted.append(want)
    for trial, want in zip(trials, wanted, strict=True) if run_rows_alone(asset) else ():
        assert_same(list(asset.run(*input_arrays(trial)).values()), want, **tolerance, where="the asset, row by row")


def op_kinds(program):
    """The kinds of the optimised IR's ops, constants aside."""
    return [op.kind for op in program._module.walk() if op.kind != "constant"]
