"""Partitions IR text, and checks that parts are whole models which together equal what they were cut from."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

from tests.helpers.ir import random_inputs
from tests.helpers.parity import arrays, assert_fully_traced, assert_same
from tracemark import Program
from tracemark.debugging import read_debug_infos
from tracemark.ir import interpreter
from tracemark.ir.text import parse_module
from tracemark.passes.manager import PassManager
from tracemark.runtime import Model


def parsed(text, weights=None):
    """Each value is named as in the text, as an export would name it."""
    module = parse_module(text, weights)
    for op in (one for one in module.walk() if one.results):
        op.results[0].holds = [op.origins[0].fx_node]
    return Program(module, PassManager())


def run_route(module, name, inputs, run=lambda part, given: interpreter.run(part.graph, given)):
    route = module.routes[name]
    tensors = dict(zip([spec.name for spec in route.signature.inputs], inputs, strict=True))
    for step in route.steps:
        results = run(module.entry_points[step.part], [tensors[name] for name in step.inputs])
        tensors.update(zip(step.outputs, results, strict=True))
    return [tensors[spec.name] for spec in route.signature.outputs]


def split(text, *strategies, weights=None, **options):
    """The partitioned program, having checked that its results did not change."""
    whole = parsed(text, weights)
    program = whole.partition(*strategies, **options)
    for name, entry in whole._module.entry_points.items():
        for size in (3, 4):
            inputs = random_inputs(entry.graph, size)
            want = interpreter.run(entry.graph, inputs)
            assert_same(arrays(run_route(program._module, name, inputs)), arrays(want), rtol=0, atol=0)
    return program


def kinds_by_part(program):
    parts = program._module.entry_points.items()
    return {name: [op.kind for op in part.graph if op.kind != "constant"] for name, part in parts}


def inputs_by_part(program):
    return {name: list(map(str, part.inputs)) for name, part in program.partition_report().parts.items()}


def run_files(program, inputs, name="main", traced=True):
    """Saves each part as an ONNX file, checks the file, and runs it alone on what the earlier ones gave."""

    def run(part, given):
        path = Path(folder, f"{part.name}.onnx")
        program.save_onnx(path, entrypoint_name=part.name)
        onnx.checker.check_model(path, full_check=True)
        assert read_debug_infos(path)[0].identifier == part.name
        if traced:
            assert_fully_traced(path)
        given = [np.array(one) for one in given]
        with Model.open(path, threads=1) as model:
            results = model.run(*given)
        written = dict(zip(part.input_names, given, strict=True))
        return [written[output.updates] if output.updates else results[output.name] for output in part.outputs]

    with tempfile.TemporaryDirectory() as folder:
        return run_route(program._module, name, arrays(inputs), run)


def loaded(program):
    with tempfile.TemporaryDirectory() as folder:
        program.save_asset(Path(folder, "model.tmk"))
        return Model.open(Path(folder, "model.tmk"), threads=1)


def assert_parts_match(program, model, inputs, name="main", **tolerance):
    with torch.no_grad():
        want = arrays(model(*inputs))
    assert_same(run_files(program, inputs, name), want, **tolerance, where="the files")
    assert_same(list(loaded(program)[name].run(*inputs).values()), want, **tolerance, where="the asset")
