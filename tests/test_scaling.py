"""The work of a conversion, counted in calls, grows in step with the program, and its depth does not grow at all."""

import cProfile
import gc
import inspect
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.helpers.large_programs import STEPS, WIDTH, exported_step, grow
from tests.helpers.parity import assert_same, export
from tracemark import Converter, TracemarkError
from tracemark.debugging import read_debug_infos
from tracemark.runtime import Model

SIZES = (100, 250, 400)


def save(program, folder):
    converted = Converter().add_exported_program(program).convert()
    converted.save_onnx(folder / "model.onnx")
    converted.save_asset(folder / "model.tmk")


def calls(program, folder):
    with cProfile.Profile() as profile:
        save(program, folder)
    return sum(entry.callcount for entry in profile.getstats())


def assert_linear(counts):
    """Given three sizes with their counts. Differences leave out the work that every conversion does."""
    (small, few), (medium, some), (large, many) = counts
    assert (many - some) / (large - medium) < 1.02 * (some - few) / (medium - small)


@contextmanager
def shallow_stack():
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


@pytest.mark.parametrize("shape", STEPS)
@pytest.mark.sweep
def test_each_further_step_takes_as_many_calls(shape, tmp_path):
    step = exported_step(STEPS[shape]())
    save(step, tmp_path)
    programs = [grow(step, size) for size in SIZES]
    assert_linear([(len(program.graph.nodes), calls(program, tmp_path)) for program in programs])


def test_an_op_with_many_operands_that_all_get_replaced(tmp_path):
    def joined(count):
        return export(lambda x: torch.cat([x.T.T for _ in range(count)]), (torch.ones(2, 3),))

    save(joined(2), tmp_path)
    assert_linear([(count, calls(joined(count), tmp_path)) for count in (30, 60, 90)])


@pytest.mark.parametrize("shape", ["writes-through-views", "views"])
def test_a_deep_chain_needs_no_deep_stack(shape, tmp_path):
    step = STEPS[shape]()
    exported = exported_step(step)
    save(exported, tmp_path)
    program = grow(exported, 1500)
    with shallow_stack():
        save(program, tmp_path)
    x, shared = torch.randn(2, 2, 7, WIDTH)
    (got,) = Model.open(tmp_path / "model.tmk", threads=1).run(x.numpy().copy(), shared.numpy()).values()
    for _ in range(operator_count(program) // operator_count(exported)):
        x, _ = step(x, shared, [])
    assert_same([got], [x.numpy()])


def operator_count(program):
    return sum(node.op == "call_function" for node in program.graph.nodes)


def test_an_op_that_stands_for_many_has_every_origin(tmp_path):
    program = grow(exported_step(STEPS["equal-subexpressions"]()), 400)
    save(program, tmp_path)
    (sine,) = (op for op in read_debug_infos(tmp_path / "model.onnx")[0].operations if op.kind == "Sin")
    names = [node.name for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)]
    assert [origin.fx_node for origin in sine.origins] == names
    assert sine.metadata("fx_values") == [names]


def test_the_collector_gets_its_settings_back():
    usual = gc.get_threshold()
    converted = Converter().add_exported_program(export(torch.relu, (torch.ones(2),))).convert()
    with pytest.raises(TracemarkError):
        converted.save_onnx("unwritten.onnx", target="unknown")
    assert gc.get_threshold() == usual
