import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import convert, export, onnx_session
from tests.helpers.tracing import line_with
from tracemark import Converter
from tracemark.debugging import explain, read_debug_infos, strip
from tracemark.debugging.reading import read_artifact
from tracemark.errors import ArtifactError, ExecutionError, UsageError
from tracemark.runtime import Model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x + F.gelu(self.dense(x)))  # block


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(10, 8), nn.Sequential(Block(), Block())

    def forward(self, ids):
        x = self.table(ids)  # lookup
        x = F.silu(x)
        return self.blocks(x)  # call


BLOCK, LOOKUP, CALL = (f"test_explain.py:{line_with(mark)}" for mark in ("block", "lookup", "call"))
SILU_KERNEL = "Mul_7/QuickGeluFusion/"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("net"), convert(Net(), (torch.ones(2, 3).long(),), [(0, 1)])
    program.save_onnx(folder / "m.onnx")
    program.save_asset(folder / "m.tmk")
    return folder


@pytest.fixture(scope="module")
def named(folder):
    """The ONNX file's first op of each kind, checks aside."""
    operations = read_debug_infos(folder / "m.onnx")[0].operations
    return {op.kind: op for op in reversed(operations) if not op.metadata("requirement")}


def kinds(explanation):
    return [op.kind for op in explanation.operations]


def test_a_node_gives_its_stack_module_and_passes(tracemark, folder, named):
    code, printed = tracemark("explain", folder / "m.onnx", named["MatMul"].name)
    lines = printed.splitlines()
    assert (code, lines[1]) == (0, "  passes: decompose")
    place, text, underline = lines[lines.index("  from aten.linear.default in blocks.0.dense (Linear)") + 1 :][:3]
    assert place.endswith(f"{BLOCK}:37 in forward")
    assert text[underline.index("^") : len(underline)] == "self.dense(x)"
    assert f"{CALL}:16 in forward" in printed
    assert printed == f"{explain(folder / 'm.onnx', named['MatMul'].name)}\n"


def test_tensors_inputs_and_weights(folder, named):
    assert explain(folder / "m.onnx", named["Gelu"].outputs[0]).operations == (named["Gelu"],)
    assert named["Gather"] in explain(folder / "m.onnx", "ids").operations
    (reader,) = explain(folder / "m.onnx", "blocks.1.dense.bias").operations
    assert reader.origins[0].module_path == "blocks.1.dense"


def test_an_fx_node_gives_its_ops(folder):
    found = explain(folder / "m.onnx", "%linear_1")
    assert str(found).startswith("the FX node %linear_1 became 2 ops")
    assert {origin.module_path for op in found.operations for origin in op.origins} == {"blocks.1.dense"}


def test_lines_and_modules_give_their_ops(tracemark, folder):
    assert kinds(explain(folder / "m.onnx", "blocks.1")) == ["MatMul", "Add", "Gelu", "Add", "LayerNormalization"]
    assert explain(folder / "m.tmk", BLOCK).operations == explain(folder / "m.tmk", CALL).operations
    (match,) = json.loads(tracemark("explain", folder / "m.tmk", "blocks.*.norm", "--json")[1])["matches"]
    assert (match["role"], [op["kind"] for op in match["operations"]]) == ("module", ["LayerNormalization"] * 2)


@pytest.mark.parametrize("query", ["BiasGelu", "BiasGelu_kernel_time", "Running BiasGelu node. Name:'BiasGelu' Status"])
def test_a_name_that_onnxruntime_made_up(folder, query):
    found = explain(folder / "m.onnx", query)
    assert kinds(found) == ["Add", "Gelu"]
    assert str(found).startswith("the BiasGelu kernel BiasGelu replaced 2 ops")


def test_a_fusion_in_an_asset(folder):
    assert kinds(explain(folder / "m.tmk", SILU_KERNEL)) == ["Sigmoid", "Mul"]


def test_a_fusion_that_only_a_default_session_makes(folder):
    (match,) = explain(folder / "m.onnx", "SkipLayerNormalization").matches
    assert ([op.kind for op in match.operations], match.note) == (["Add", "LayerNormalization"], "in a default session")


def test_real_errors(tracemark, folder, named, monkeypatch):
    bad = np.full((2, 3), 99)
    with pytest.raises(Exception, match="out of data bounds") as theirs:
        onnx_session(folder / "m.onnx").run(None, {"ids": bad})
    assert explain(folder / "m.onnx", str(theirs.value)).operations == (named["Gather"],)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(str(theirs.value).encode())))
    assert LOOKUP in tracemark("explain", folder / "m.onnx", "-")[1]
    with pytest.raises(ExecutionError) as ours:
        Model.open(folder / "m.tmk").run(bad)
    assert "Gather" in kinds(explain(folder / "m.tmk", str(ours.value)))


def test_an_error_inside_a_branch_gives_the_innermost_node_first(tmp_path):
    def model(x, index):
        return torch.cond(x.sum() > 0, lambda x, index: F.embedding(index, x), lambda x, index: x * 2, (x, index))

    convert(model, (torch.ones(2, 3), torch.zeros(2).long())).save_onnx(tmp_path / "m.onnx")
    with pytest.raises(Exception, match="out of data bounds") as failure:
        onnx_session(tmp_path / "m.onnx").run(None, {"args_0": np.ones((2, 3), "f"), "args_1": np.full(2, 9)})
    assert kinds(explain(tmp_path / "m.onnx", str(failure.value))) == ["Gather", "If"]


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("{{ForeignNode[{MatMul.name}...{Gelu.name}]}}", ["MatMul", "Add", "Gelu"]),
        ("{{ForeignNode[{Add.name} + (Unnamed Layer* 3) [Shuffle]...{Gelu.name}]}}", ["Add", "Gelu"]),
        ("{MatMul.name} + {Add.name}", ["MatMul", "Add"]),
        ("{MatMul.name}+{Add.name}_myl0_3", ["MatMul", "Add"]),
        ("PWN({Add.name}, {Gelu.name})", ["Add", "Gelu"]),
        ("__myl_AddGel_myl0_4 [ONNX Layer: {Add.name}]\x1f[ONNX Layer: {Gelu.name}]", ["Add", "Gelu"]),
        ('While parsing node number 3 [Gelu -> "{Gelu.outputs[0]}"]:\ninput: "{Add.outputs[0]}"', ["Gelu"]),
        ("Error Code 4: Internal Error ({MatMul.name}: the output has the wrong rank)", ["MatMul"]),
    ],
)
def test_what_tensorrt_says_of_an_engine(folder, named, monkeypatch, template, wanted):
    def no_graph():
        raise ArtifactError("an engine has no graph")

    artifact = read_artifact(folder / "m.onnx")
    engine = replace(artifact, parts={"main": replace(artifact.parts["main"], graph=no_graph)})
    monkeypatch.setattr("tracemark.debugging.explaining.explain.read_artifact", lambda *given, **options: engine)
    assert explain("engine", template.format(**named)).operations == tuple(named[kind] for kind in wanted)


def test_precision_and_its_reason_are_shown(tmp_path):
    program = Converter().add_exported_program(export(Block(), (torch.ones(2, 8),))).convert(precision="fp16")
    program.save_onnx(tmp_path / "m.onnx")
    product = next(op for op in explain(tmp_path / "m.onnx", "dense").operations if op.kind in ("Gemm", "MatMul"))
    assert "  precision: fp16, as the policy asks for it\n" in str(explain(tmp_path / "m.onnx", product.name))


def test_names_stay_text(tracemark):
    layers = nn.Sequential()
    layers.add_module("a\x1b[2Jb", nn.ReLU())
    convert(layers, (torch.ones(2),)).save_asset("m.tmk")
    np.savez("x.npz", np.ones(2, "f"))
    for command in (
        ["explain", "m.tmk", "Relu_0"],
        ["explain", "m.tmk", "a*"],
        ["profile", "m.tmk", "--inputs", "x.npz"],
    ):
        printed = tracemark(*command)[1]
        assert ("\x1b" in printed, "a\\x1b[2Jb" in printed) == (False, True)


def test_every_entry_point_is_searched(tmp_path):
    converter = Converter()
    for name, function in (("one", torch.exp), ("two", lambda x: x.exp() + 1)):
        converter.add_exported_program(export(function, (torch.ones(2),)), entrypoint_name=name)
    converter.convert().save_asset(tmp_path / "m.tmk")
    assert [match.part for match in explain(tmp_path / "m.tmk", "Exp_0").matches] == ["one", "two"]
    assert str(explain(tmp_path / "m.tmk", "Exp_0", entrypoint="two")).startswith("in two:\n")


def test_a_stripped_artifact_needs_its_symbols(folder, tmp_path):
    strip(folder / "m.tmk", tmp_path / "bare.tmk", symbols=tmp_path / "m.symbols")
    with pytest.raises(ArtifactError, match="is stripped"):
        explain(tmp_path / "bare.tmk", SILU_KERNEL)
    for query in (SILU_KERNEL, "blocks.1.dense.bias"):
        assert explain(tmp_path / "bare.tmk", query, symbols=tmp_path / "m.symbols") == explain(folder / "m.tmk", query)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (" ", "the query must be text"),
        ("Gelu_100", "the closest names are"),
        ("test_explain.py:1", f"the nearest lines with ops are {line_with('block')}"),
        ("absent.py:1", "its ops come from .*test_explain.py"),
        ("dense", r"try '\*.dense'"),
        ("Linear", r"that is a class, .* such as blocks\.0\.dense"),
        ("aten.linear", "that is a kind of op"),
        ("while running Gather node. Name:'Gather_99' Status", "no node named 'Gather_99'"),
        ("__myl_AddGel_myl0_4", "exportLayerInfo"),
        ("the output of this is no error", "nothing in"),
    ],
)
def test_a_miss_says_what_to_try(folder, query, message):
    with pytest.raises(UsageError, match=message):
        explain(folder / "m.tmk", query)


def test_inspect_and_plain_queries_import_nothing_heavy(folder, named):
    script = """if True:
        import contextlib, sys, tracemark
        from tracemark.debugging import explain, inspect
        str(inspect(sys.argv[1]))
        for query in sys.argv[2:]:
            with contextlib.suppress(tracemark.TracemarkError):
                str(explain(sys.argv[1], query))
        print({"torch", "onnx", "onnxruntime"} & set(sys.modules))"""
    gelu = named["Gelu"]
    queries = gelu.name, gelu.outputs[0], "ids", BLOCK, "blocks.0", "blocks.7", "absent.py:1", f"Name:'{gelu.name}'"
    command = [sys.executable, "-c", script, folder / "m.onnx", *queries]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3]) == "set()\n"
