import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

from tests.helpers.bundles import save_release
from tests.helpers.sources import LAYERED, convert_source
from tracemark import ArtifactError, Converter, UsageError
from tracemark.debugging import inspect, strip
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.text import fold_repeats
from tracemark.partitioning import ByCut

SOURCE = LAYERED.replace("self.layers(x)", "self.layers(x[:2] + x[0])")
WEIGHT_BYTES = 4 * (3 * 16 + 2400)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspected")
    program = convert_source(folder / "source", SOURCE)[1]
    program.save_asset(folder / "m.tmk")
    program.save_asset(folder / "embedded.tmk", debug="source")
    program.save_asset(folder / "bare.tmk", debug="none")
    program.save_onnx(folder / "m.onnx")
    program.save_onnx(folder / "external.onnx", external_data=True)
    program.save_bundle(folder / "bundle")
    return folder


@pytest.fixture(autouse=True)
def copies(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def lines_of(*arguments, **options):
    return str(inspect(*arguments, **options)).splitlines()


@pytest.mark.parametrize("name", ["m.tmk", "m.onnx", "external.onnx", "bundle"])
def test_the_interface_the_bytes_and_the_ops_by_line(name):
    found, files = inspect(name), [*Path().glob(f"{name}*"), *Path(name).glob("*")]
    assert found.file_bytes == sum(file.stat().st_size for file in files if file.is_file())
    assert WEIGHT_BYTES <= found.weight_bytes < WEIGHT_BYTES + 200
    assert found.debug_bytes == len(read_artifact(name).debug_table)
    model, part = onnx.load("m.onnx"), found.to_json()["parts"][0]
    versions = (model.opset_import[0].version, model.ir_version)
    if name == "m.tmk":
        assert f"needs   ONNX Runtime {read_artifact(name).oldest_onnxruntime} or later" in str(found)
    else:
        assert (part["opset"], part["ir_version"]) == versions
        assert "onnx    opset {}, IR version {}".format(*versions) in str(found)
    assert {
        "  input   x: float32[batch, 4]",
        "  output  output: float32[2, 600]",
        "  size    batch: any size, exported at 3",
        "  net.py:12  Mul x3, Sub x3",
    } <= set(str(found).splitlines())


def test_the_module_tree_folds_equal_layers():
    assert lines_of("m.tmk", by="module", modules=["layers", "head"])[-5:] == [
        "  (root)  13 ops",
        "    layers  12 ops",
        "      {0-2} (Block)  4 ops: Mul, Relu, Sub",
        "        fc (Linear)  1 op: Gemm",
        "    head (Linear)  1 op: Gemm",
    ]


def test_only_modules_that_read_the_same_are_folded():
    sections = {f"h.{index}.fc2": ["same"] for index in (0, 1, 2, 4, 10)} | {"h.3.fc2": ["odd"], "h.01.fc2": ["same"]}
    assert list(fold_repeats(sections)) == ["h.{0-2,4,10}.fc2", "h.3.fc2", "h.01.fc2"]


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ("--line net.py:23-24", ["Sin", "Cos"]),
        ("--module layers.1", ["Gemm", "Relu", "Mul", "Sub"]),
        ("--module layers.* --kind relu", ["Relu"] * 3),
        ("--kind aten.linear --kind Div --line source/net.py:25", ["Div", "Gemm"]),
        ("--kind Conv", []),
    ],
)
def test_filters(tracemark, options, kinds):
    (entry,) = json.loads(tracemark("inspect", "m.tmk", "--json", *options.split())[1])["entry_points"]
    assert [op["kind"] for op in entry["operations"]] == kinds
    printed = tracemark("inspect", "m.tmk", "--by", "op", *options.split())[1]
    assert f"entry point main: {len(kinds)} of " in printed
    assert ("no op passes the filters" in printed) == (not kinds)
    assert all(f"  {op['name']} " in printed for op in entry["operations"])


def test_an_annotated_file_has_ops_under_lines_and_counts_under_calls():
    lines = lines_of("m.tmk", annotate="source/net.py", source_roots=["source"], modules=["layers"])
    assert [line[5:] for line in lines if line[3:4] == "|"] == SOURCE.splitlines()
    assert lines[11:15] == [
        "11 |         y = self.fc(x).relu()",
        "   =         Gemm x3, Relu x3",
        "12 |         return x - y * 0.5",
        "   =         Mul x3, Sub x3",
    ]
    assert "   =         12 ops in what it calls" in lines


def test_a_changed_file_is_flagged_and_not_shown():
    Path("source/net.py").write_text(SOURCE.replace("relu", "gelu"))
    text = str(inspect("m.tmk", annotate="net.py", source_roots=["source"]))
    assert ("has changed since the conversion" in text, "gelu" in text, "Relu x3" in text) == (True, False, True)
    assert lines_of("m.tmk", source_roots=["source"])[-1] == "note: net.py has changed since the conversion"
    assert ".relu()" in str(inspect("embedded.tmk", annotate="net.py", source_roots=["source"]))
    assert "not on the import path" in lines_of("m.tmk", annotate="net.py")[0]


def test_without_records_the_interface_is_still_shown():
    stripped = strip("m.tmk", "out.tmk")
    for name, reason in (("out.tmk", "is stripped"), ("bare.tmk", "saved without debug records")):
        lines = lines_of(name)
        assert ("  input   x: float32[batch, 4]" in lines, reason in lines[-1]) == (True, True)
        assert not [line for line in lines + lines_of(name, by="weight") if "net.py" in line or "head" in line]
        with pytest.raises(ArtifactError, match=reason):
            inspect(name, kinds=["Relu"])
    for by in ("line", "weight"):
        assert lines_of("out.tmk", by=by, symbols=stripped.symbols)[1:] == lines_of("m.tmk", by=by)[1:]
    assert "     9.6 kB  head.weight" in lines_of("m.tmk", by="weight")
    assert any(line.startswith("  needs") and "net.py:22" in line for line in lines_of("m.tmk"))


def test_the_ops_are_listed_when_the_data_file_is_missing():
    Path("external.onnx.data").unlink()
    found = inspect("external.onnx")
    assert (found.weight_bytes, "external.onnx.data" in found.notes[0], "Relu x3" in str(found)) == (None, True, True)


def test_entry_points_share_weights_and_a_bundle_lists_its_files(tmp_path):
    found = inspect(save_release(tmp_path))
    assert sum(one.nbytes for part in found.parts.values() for one in part.weights) - found.weight_bytes == 48 * 48 * 4
    assert {"  state   total: float32[32]", "  file    labels: labels.json"} <= set(str(found).splitlines())
    assert list(inspect("release", entrypoint="tally").parts) == ["tally"]


def test_parts_their_wiring_and_precision_notes():
    module = convert_source(Path("cut").absolute(), LAYERED)[0]
    converter = Converter().add_pytorch_module(module, (torch.ones(3, 4),))
    converter.convert(precision="fp16").partition(ByCut("head")).save_asset("cut.tmk")
    lines = lines_of("cut.tmk")
    *_, before, last = steps = read_artifact("cut.tmk").route().steps
    assert f"  step    {last.part}({before.outputs[0]}) -> output" in lines
    assert [line.split()[1] for line in lines if line.startswith("  part")] == [f"{step.part}:" for step in steps]
    assert lines[lines.index("    precision") + 1].startswith("      fp16, as ")
    assert "  precision" not in lines_of("m.tmk")


def test_a_file_from_torch_onnx_export():
    module = convert_source(Path("peer").absolute(), LAYERED)[0].eval()
    torch.onnx.export(module, (torch.ones(3, 4),), "peer.onnx", dynamo=True, verbose=False)
    assert any(line.endswith("net.py:23  Sin") for line in lines_of("peer.onnx"))
    assert "      {0-2} (Block)  4 ops: Mul, Relu, Sub" in lines_of("peer.onnx", by="module")
    assert "a = x.sin()" in str(inspect("peer.onnx", annotate="net.py"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "file"}, "line, module, op, weight"),
        ({"annotate": "other.py"}, "no op came from other.py; the records name: net.py"),
        ({"lines": ["42"]}, "not a place in the source"),
        ({"entrypoint": "decode"}, "the model has main"),
    ],
)
def test_bad_options_get_a_message(options, message):
    with pytest.raises(UsageError, match=message):
        inspect("m.tmk", **options)


def test_the_command_loads_no_heavy_package(tmp_path, pytestconfig):
    command = [sys.executable, "-X", "importtime", "-m", "tracemark.cli", "inspect", tmp_path / "m.onnx"]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in run.stderr.splitlines()}
    assert ("numpy" in imported, imported & {"torch", "onnx", "onnxruntime"}) == (True, set())
