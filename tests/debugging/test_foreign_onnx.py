import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.helpers.tracing import line_with
from tracemark.debugging import Position, explain, profile, read_debug_infos
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.sources import Availability, Sources


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(512, 512)

    def forward(self, x):
        y = self.dense(x)  # dense
        return y.relu(), torch.arange(x.shape[0])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("foreign") / "m.onnx"
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(Net().eval(), (torch.ones(4, 512),), path, dynamic_shapes=shapes, verbose=False)
    return path


def with_trace(tmp_path, trace, key="pkg.torch.onnx.stack_trace"):
    model = onnx.parser.parse_model("main (float[2] x) => (float[2] y) { y = Exp(x) }")
    if key:
        model.graph.node[0].metadata_props.add(key=key, value=trace)
    else:
        model.graph.node[0].doc_string = trace
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_every_node_has_a_place(exported):
    (record,) = read_debug_infos(exported)
    assert all(op.source_locations[0].file_name.endswith("test_foreign_onnx.py") for op in record.operations)
    origins = {op.kind: op.origins[0] for op in record.operations}
    assert (origins["Gemm"].torch_op, origins["Gemm"].module_path) == ("aten.linear.default", "dense")
    assert origins["Gemm"].call_stack[0].file_name == "torch/nn/modules/linear.py"
    assert (origins["Gemm"].position, origins["Shape"].position) == (Position.LINE, Position.DERIVED)


def test_the_commands_read_it(tracemark, exported):
    code, printed = tracemark("inspect", exported, "--json")
    assert (code, json.loads(printed)["entry_points"][0]["inputs"][0]["shape"][1]) == (0, 512)
    (gemm,) = explain(exported, f"test_foreign_onnx.py:{line_with('dense')}").operations
    assert "| y = self.dense(x)" in tracemark("explain", exported, gemm.name)[1]
    result = profile(exported, [np.ones((300, 512), "f")], threads=1)
    assert (result.attributed, result.lines[0].line) == (1, line_with("dense"))


def test_its_records_need_no_weights(exported, tmp_path):
    assert explain(shutil.copy(exported, tmp_path), "dense").operations[0].kind == "Gemm"


@pytest.mark.parametrize("command", [["inspect"], ["explain", "y"], ["profile"]])
def test_no_traces_at_all(tracemark, tmp_path, command):
    code, printed = tracemark(command[0], with_trace(tmp_path, ""), *command[1:])
    assert (code, "has no Tracemark debug records and no stack traces" in printed) == (1, True)


def test_an_absolute_path_is_looked_for_only_under_the_roots(tmp_path):
    source = tmp_path / "project" / "package" / "layers.py"
    source.parent.mkdir(parents=True)
    source.write_text("secret = 1\nif True:\n    y = x.exp()\n")
    table = read_artifact(with_trace(tmp_path, f'File "{source}", line 3, in forward\n    y = x.exp()')).table
    name = source.as_posix()
    assert Sources(table)[name].lines == {3: "y = x.exp()"}
    assert Sources(table, [tmp_path / "project"])[name].availability == Availability.MATCHING
    source.write_text("secret = 1\nif True:\n    y = x.sin()\n")
    assert Sources(table, [tmp_path / "project"])[name].lines == {3: "y = x.exp()"}


def test_the_torchscript_exporters_traces(tmp_path):
    trace = "C:\\app\\net.py(7): forward\n/env/site-packages/torch/nn/modules/module.py(1775): _call_impl\n"
    (op,) = explain(with_trace(tmp_path, trace, key=None), "net.py:7").operations
    assert list(map(str, op.origins[0].call_stack)) == ["C:/app/net.py:7"]
