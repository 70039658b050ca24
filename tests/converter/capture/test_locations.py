"""Locations are read back from the artifact and checked against the source text itself."""

import importlib
import sys
import textwrap

import pytest
import torch

import tracemark
from tracemark.debugging import Position, read_debug_infos

SOURCE = """
import torch
from torch import nn


def helper(größe):
    naïve = "日本語🙂"; result = größe.sin() + torch.cos(größe)
    return result


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return torch.tanh(
            self.linear(helper(x)),
        )


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        y = self.inner(x).exp()
        return y.reshape(4, x.shape[0], 1) * torch.arange(x.shape[0] * 2).sum()


class Branching(nn.Module):
    def forward(self, x):
        def taken(x):
            return x.sin()

        return torch.cond(x.sum() > 0, taken, lambda x: 2 * x.cos(), (x,))


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
"""
EXAMPLE = (torch.ones(3, 4),)
DYNAMIC = ({0: torch.export.Dim.DYNAMIC},)


@pytest.fixture(params=["\n"])
def net(request, tmp_path, monkeypatch):
    package = tmp_path / "zoo"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "net.py").write_text(SOURCE, encoding="utf-8", newline=request.param)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("zoo.net")
    del sys.modules["zoo"], sys.modules["zoo.net"]


def operations(program, folder, **options):
    tracemark.Converter().add_exported_program(program).convert().save_onnx(folder / "m.onnx", **options)
    return read_debug_infos(folder / "m.onnx")[0].operations


def by_kind(program, folder, **options):
    return {op.kind: op for op in operations(program, folder, **options)}


def text_of(location):
    assert location.file_name == "zoo/net.py"
    lines = SOURCE.split("\n")[location.line - 1 : location.end_line]
    lines[-1] = lines[-1][: location.end_column - 1]
    return "\n".join(lines)[location.column - 1 :]


def saved_and_loaded(program, folder):
    torch.export.save(program, folder / "m.pt2")
    return torch.export.load(folder / "m.pt2")


@pytest.mark.parametrize("net", ["\n", "\r\n"], indirect=True)
@pytest.mark.parametrize("route", ["direct", "strict", "saved", "decomposed"])
def test_ranges_slice_out_the_expression(net, tmp_path, route):
    program = tracemark.export(net.Outer(), EXAMPLE, dynamic_shapes=DYNAMIC, strict=route == "strict")
    program = saved_and_loaded(program, tmp_path) if route == "saved" else program
    ops = by_kind(program.run_decompositions() if route == "decomposed" else program, tmp_path)
    assert {kind: text_of(ops[kind].source_locations[0]) for kind in ("Sin", "Cos", "Tanh", "Exp")} == {
        "Sin": "größe.sin()",
        "Cos": "torch.cos(größe)",
        "Tanh": "torch.tanh(\n            self.linear(helper(x)),\n        )",
        "Exp": "self.inner(x).exp()",
    }
    (origin,) = ops["Sin"].origins
    assert [(frame.function, text_of(frame)) for frame in origin.call_stack] == [
        ("helper", "größe.sin()"),
        ("forward", "helper(x)"),
        ("forward", "self.inner(x)"),
    ]
    assert (origin.torch_op, origin.module_path, origin.module_class) == ("aten.sin.default", "inner", "zoo.net.Inner")
    assert origin.position == Position.EXACT


def test_a_torch_layer_is_located_where_the_user_calls_it(net, tmp_path):
    gemm = by_kind(tracemark.export(net.Outer(), EXAMPLE), tmp_path)["Gemm"]
    assert text_of(gemm.source_locations[0]) == "self.linear(helper(x))"
    assert (gemm.origins[0].module_path, gemm.origins[0].call_stack[0].file_name) == (
        "inner.linear",
        "torch/nn/modules/linear.py",
    )


def test_a_model_wholly_inside_torch_is_located_there(tmp_path):
    (gemm,) = operations(tracemark.export(torch.nn.Linear(4, 2), EXAMPLE), tmp_path)
    assert gemm.source_locations[0].file_name == "torch/nn/modules/linear.py"


def test_shape_arithmetic_is_derived_from_the_op_that_needs_it(net, tmp_path):
    ops = operations(tracemark.export(net.Outer(), EXAMPLE, dynamic_shapes=DYNAMIC), tmp_path)
    shape = next(op for op in ops if op.kind == "Shape")
    assert shape.origins[0].position == Position.DERIVED
    assert text_of(shape.source_locations[0]) == "torch.arange(x.shape[0] * 2)"


@pytest.mark.parametrize("opset", [20, 23])
def test_a_fused_op_lists_all_it_came_from(net, tmp_path, opset):
    for op in operations(tracemark.export(net.Norm(), EXAMPLE), tmp_path, opset=opset):
        assert [origin.torch_op.split(".")[1] for origin in op.origins] == ["pow", "mean", "add", "rsqrt", "mul"]
        assert text_of(op.source_locations[0]) == "x.pow(2)"
        assert "fuse" in op.metadata("passes")


def test_ops_in_a_branch_have_their_own_ranges(net, tmp_path):
    ops = by_kind(tracemark.export(net.Branching(), EXAMPLE), tmp_path)
    assert [text_of(ops[kind].source_locations[0]) for kind in ("Sin", "Cos", "Mul")] == [
        "x.sin()",
        "x.cos()",
        "2 * x.cos()",
    ]
    assert text_of(ops["If"].source_locations[0]).startswith("torch.cond(")


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_called_in_a_branch_keeps_its_path(net, tmp_path, strict):
    class Gated(net.Outer):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.inner(x), lambda x: -x, (x,))

    ops = by_kind(tracemark.export(Gated(), EXAMPLE, strict=strict), tmp_path)
    assert [ops[kind].origins[0].module_path for kind in ("Gemm", "Tanh", "Neg")] == ["inner.linear", "inner", ""]


def test_a_plain_export_gives_lines_and_guesses_no_columns(net, tmp_path):
    (origin,) = by_kind(torch.export.export(net.Outer(), EXAMPLE), tmp_path)["Exp"].origins
    location = origin.source_location
    assert "y = self.inner(x).exp()" in SOURCE.split("\n")[location.line - 1]
    assert (location.file_name, location.column, location.end_column, origin.position) == ("zoo/net.py", 0, 0, "line")


def test_a_plain_strict_export_gives_helpers_and_start_columns(net, tmp_path):
    program = torch.export.export(net.Outer(), EXAMPLE, strict=True)
    ops = by_kind(program, tmp_path)
    assert ops["Sin"].source_locations[0].function == "helper"
    location = ops["Exp"].source_locations[0]
    # Neither torch 2.11 nor Python 3.13 underlines this call.
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)
    is_underlined = node.stack_trace.endswith("^\n")
    start = SOURCE.split("\n")[location.line - 1].index("self.inner(x).exp()")
    assert location.column == (start + 1 if is_underlined else 0)
    assert location.end_column == 0


def test_no_artifact_holds_a_path_of_this_machine(net, tmp_path):
    for program in (tracemark.export(net.Outer(), EXAMPLE), torch.export.export(net.Outer(), EXAMPLE)):
        frames = [frame for op in operations(program, tmp_path) for one in op.origins for frame in one.call_stack]
        assert {frame.file_name for frame in frames} == {"zoo/net.py", "torch/nn/modules/linear.py"}
        assert str(tmp_path).encode() not in (tmp_path / "m.onnx").read_bytes()


def test_traces_from_another_machine_lose_their_folders(net, tmp_path):
    program = torch.export.export(net.Norm(), EXAMPLE)
    paths = [
        "C:\\Users\\someone\\run.py",
        "/opt/env/lib/python3.12/site-packages/lib/layers.py",
        "/home/someone/net.py",
    ]
    for node in program.graph.nodes:
        node.meta["stack_trace"] = "\n".join(f'File "{path}", line 7, in forward\n    code' for path in paths)
    stack = operations(program, tmp_path)[0].origins[0].call_stack
    assert [frame.file_name for frame in stack] == ["net.py", "lib/layers.py", "run.py"]


def test_code_without_a_file_has_lines_only(tmp_path):
    names = {"torch": torch}
    exec(textwrap.dedent("class M(torch.nn.Module):\n def forward(self, x):\n  return x.sin()"), names)
    (op,) = operations(tracemark.export(names["M"](), EXAMPLE), tmp_path)
    assert (str(op.source_locations[0]), op.origins[0].position) == ("<string>:3", "line")


def test_a_program_without_traces_converts_with_a_warning(net, tmp_path):
    program = torch.export.export(net.Norm(), EXAMPLE)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with pytest.warns(tracemark.TracemarkWarning, match="no stack traces"):
        ops = operations(program, tmp_path)
    assert (ops[0].source_locations, ops[0].origins[0].fx_node) == ((), "pow_1")


def test_a_model_that_only_returns_its_input_is_located(tmp_path):
    class Through(torch.nn.Module):
        def forward(self, x):
            return x

    (op,) = operations(tracemark.export(Through(), EXAMPLE), tmp_path)
    assert (op.source_locations[0].line, op.origins[0].position) == (Through.forward.__code__.co_firstlineno, "derived")


def test_export_leaves_torch_as_it_was_even_when_it_fails():
    def patched():
        return torch.fx.proxy.TracerBase.create_node, torch._prims_common.check_contiguous_sizes_strides

    original = patched()
    with pytest.raises(tracemark.ConversionError):
        tracemark.export(torch.nn.Linear(5, 2), EXAMPLE)
    with pytest.raises(RuntimeError):
        tracemark.export(torch.nn.Linear(5, 2), EXAMPLE, preserve_module_call_signature=())
    assert patched() == original


def test_an_op_without_a_trace_is_derived_from_its_operand_and_not_from_the_next_node(tmp_path):
    class Two(torch.nn.Module):
        def forward(self, x):
            first = x.exp()
            return first.cos().sin(), x.tanh()

    program = torch.export.export(Two(), (torch.ones(3),))
    for node in program.graph.nodes:
        if node.name in ("cos", "sin"):
            del node.meta["stack_trace"]
    tracemark.Converter().add_exported_program(program).convert().save_onnx(tmp_path / "m.onnx")
    lines = {op.kind: op.source_locations[0].line for op in read_debug_infos(tmp_path / "m.onnx")[0].operations}
    assert lines["Sin"] == lines["Cos"] == lines["Exp"] != lines["Tanh"]
