"""What people give as a model: a .pt2 from another machine, and things that are not a model at all."""

import io
import json
import os
import pickle
import re
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tracemark
from tests.helpers.torch_versions import needs_torchscript
from tracemark import Converter, UsageError, load
from tracemark.debugging.reading import read_artifact
from tracemark.runtime import Model

SOURCE = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.layer(x[:, :4]) + torch.arange(4, device=x.device)
"""
X = torch.ones(3, 5)
TORCH = Path(torch.__file__).parent


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The module, the file that it was in, and the members of its archive."""
    (file := tmp_path_factory.mktemp("gone") / "net.py").write_text(SOURCE)
    module = runpy.run_path(str(file), run_name="zoo.vision.net")["Net"]().requires_grad_(False)
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("width", min=5)},)
    torch.export.save(torch.export.export(module, (X,), dynamic_shapes=sizes), stored := io.BytesIO())
    file.unlink()
    with zipfile.ZipFile(stored) as archive:
        return module, file, {name: archive.read(name) for name in archive.namelist()}


def write_pt2(members, replacements):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in members.items():
            for old, new in replacements.items() if name.endswith(".json") else ():
                content = content.replace(old.encode(), new.encode())
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("project", "library"),
    [
        ("/home/someone/work/zoo/vision/net.py", "/home/someone/env/lib/python3.12/site-packages/torch"),
        ("/home/someone/work/zoo/vision/net.py", "/home/someone/pytorch/torch"),
        (r"C:\Users\someone\my work\zoo\vision\net.py", r"C:\Users\someone\env\Lib\site-packages\torch"),
        (r"\\someone\share\zoo\vision\net.py", r"D:\someone\torch"),
        (r"..\someone\zoo\vision\net.py", r"D:\someone\torch"),
    ],
)
def test_paths_of_another_machine_give_names_in_the_package(saved, tracemark, project, library):
    _, file, members = saved
    write_pt2(members, {str(file): json.dumps(project)[1:-1], str(TORCH): json.dumps(library)[1:-1]})
    assert tracemark("convert", "m.pt2", "-o", "m.tmk", "--debug", "source")[0] == 0
    table = read_artifact("m.tmk").table
    assert {str(op.source_locations[0]) for op in table.records[0].operations} == {"zoo/vision/net.py:8"}
    assert set(table.sources) == {"zoo/vision/net.py", "torch/nn/modules/linear.py"}
    assert table.sources["zoo/vision/net.py"].lines == {8: SOURCE.splitlines()[7].strip()}
    assert "someone" not in repr(table) and b"someone" not in Path("m.tmk").read_bytes()


def test_a_program_for_a_gpu_converts_without_one(saved, tracemark):
    module, _, members = saved
    name = next(name for name in members if "sample_inputs" in name)
    with zipfile.ZipFile(io.BytesIO(members[name])) as inputs, zipfile.ZipFile(moved := io.BytesIO(), "w") as copy:
        for member in inputs.namelist():
            copy.writestr(member, inputs.read(member).replace(b"X\x03\0\0\0cpu", b"X\x07\0\0\0cuda:63"))
    write_pt2(members | {name: moved.getvalue()}, {'"cpu", "index": null': '"cuda", "index": 63'})
    assert b"cuda:63" in Path("m.pt2").read_bytes() and b'"cuda"' in Path("m.pt2").read_bytes()
    assert tracemark("convert", "m.pt2", "-o", "m.tmk")[0] == 0
    x = torch.randn(2, 7)
    np.testing.assert_allclose(Model.open("m.tmk").run(x)["output"], module(x), atol=1e-5)


def test_the_class_of_an_output_is_imported_only_if_trusted(saved, tracemark):
    Path("late_outputs.py").write_text(
        "import dataclasses, torch\n@dataclasses.dataclass\nclass Result:\n    scores: torch.Tensor\n"
        "torch.export.register_dataclass(Result, serialized_type_name='late_outputs.Result')"
    )
    leaf = {"type": None, "context": None, "children_spec": []}
    result = {"type": "late_outputs.Result", "context": '[["scores"], []]', "children_spec": [leaf]}
    write_pt2(saved[2], {json.dumps(json.dumps([1, leaf])): json.dumps(json.dumps([1, result]))})
    code, printed = tracemark("check", "m.pt2", "--trust-code")
    assert (code, "late_outputs.Result is not registered; write a function" in printed) == (1, True), printed
    sys.path.insert(0, os.getcwd())
    code, printed = tracemark("check", "m.pt2")
    assert (code, "late_outputs must be imported" in printed, "late_outputs" in sys.modules) == (1, True, False)
    Converter().add_exported_program(load("m.pt2", trust_code=True)).convert().save_asset("m.tmk")
    assert [one.name for one in Model.open("m.tmk").outputs] == ["scores"]


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"aten.linear": "theirs.linear"}, "torch.ops.theirs.linear.default is not registered; write a function"),
        ({'"major": ': '"major": 9'}, "schema version"),
        ({'"graph_module"': "["}, "cannot load m.pt2"),
    ],
)
def test_a_program_that_torch_cannot_load_gets_one_line(saved, tracemark, caplog, replacements, message):
    write_pt2(saved[2], replacements)
    code, printed = tracemark("check", "m.pt2")
    assert (code, message in printed, printed.count("\n")) == (1, True, 1), printed
    assert not caplog.records


LAYER = torch.nn.Linear(4, 4)


def converted():
    return Converter().add_pytorch_module(LAYER, (torch.ones(4),)).convert()


MISTAKES = {
    "weights.pt": (lambda path: torch.save(LAYER.state_dict(), path), "a checkpoint.*--weights"),
    "weights.pt2": (lambda path: torch.save({"model": LAYER.state_dict()}, path), "a checkpoint"),
    "old.pth": (
        lambda path: torch.save(LAYER.state_dict(), path, _use_new_zipfile_serialization=False),
        "a checkpoint",
    ),
    "weights.safetensors": (lambda path: save_file(LAYER.state_dict(), path), "a checkpoint"),
    "module.pt": (lambda path: torch.save(LAYER, path), "a pickled module.*torch.load"),
    "module.pkl": (lambda path: Path(path).write_bytes(pickle.dumps(LAYER)), "a pickled module"),
    "script.pt": (lambda path: torch.jit.trace(LAYER, torch.ones(4)).save(path), "TorchScript.*file.py:function"),
    "m.onnx": (lambda path: converted().save_onnx(path), "an ONNX file, converted already"),
    "m.bin": (lambda path: converted().save_asset(path), "a Tracemark asset"),
    "x.npz": (lambda path: np.savez(path, X), "--inputs"),
    "net.py": (lambda path: Path(path).write_text(SOURCE), "file.py:function"),
    "cut.pt2": (lambda path: Path(path).write_bytes(b"PK\3\4" + bytes(99)), "cut short"),
    "lfs.pt2": (lambda path: Path(path).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "empty.pt2": (lambda path: Path(path).touch(), "it is empty"),
    "notes.txt": (lambda path: Path(path).write_text("a model"), "some other kind"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[needs_torchscript] * (one == "script.pt")) for one in MISTAKES]
)
def test_a_file_of_another_kind_is_named_for_what_it_is(tracemark, name):
    write, message = MISTAKES[name]
    write(name)
    code, printed = tracemark("convert", name, "-o", "out.tmk")
    assert code == 1 and re.match(f"error: {name} is not a program saved by torch.export.save: .*{message}", printed)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: LAYER.state_dict(), "load_state_dict"),
        (lambda: Path("m.pt2"), "tracemark.load"),
    ],
)
def test_an_object_of_another_kind_is_too(given, message):
    for call in (tracemark.export, Converter().add_pytorch_module):
        with pytest.raises(UsageError, match=message):
            call(given(), (torch.ones(4),))
    with pytest.raises(UsageError, match=message):
        Converter().add_exported_program(given())
