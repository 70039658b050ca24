import importlib
import json
import shutil
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import tracemark
from tests.helpers.bundles import WIDTH, contents, save_release
from tracemark import ArtifactError, UsageError
from tracemark.backends.build import read_build
from tracemark.backends.writers.bundle import write_bundle
from tracemark.debugging import read_debug_infos, strip, stripping
from tracemark.debugging.reading import read_artifact
from tracemark.runtime import Model

SOURCE = """import torch


def whisper(x, weight):
    return (x @ weight).tanh()


class Secret(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hush = torch.nn.Linear(64, 64)
        self.mum = torch.nn.Parameter(torch.randn(64, 64))
        self.muted = torch.nn.Parameter(torch.randn(64))

    def forward(self, x):
        y = self.hush(x[:2])
        return torch.cond(x.sum() > 0, lambda y: whisper(y, self.mum), lambda y: y * self.muted, (y,))
"""
SECRETS = (b"undercover", b"Secret", b"hush", b"whisper", b"forward", b"muted", b"linear.py", b"Linear")
KINDS = ("m.tmk", "m.onnx", "external.onnx", "bundle")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The module, and a folder of its artifacts. Those under other/ differ in one weight."""
    folder = tmp_path_factory.mktemp("saved")
    (folder / "undercover.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        module = importlib.import_module("undercover").Secret()
        exported = tracemark.export(module, (torch.ones(4, 64),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for place in (folder / "other", folder):
        module.mum.data[0, 0] += 1
        program = tracemark.Converter().add_exported_program(exported).convert()
        program.save_asset(place / "m.tmk", debug="source")
        program.save_onnx(place / "m.onnx")
        program.save_onnx(place / "external.onnx", external_data=True)
        program.save_bundle(place / "bundle")
    yield module, folder
    # In eager, torch.cond imports the module of its functions.
    del sys.modules["undercover"]


@pytest.fixture(autouse=True)
def copies(saved, tmp_path, monkeypatch):
    shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def secrets_in(path):
    files = [file for one in Path().glob(f"{path}*") for file in (one, *one.rglob("*")) if file.is_file()]
    stored = b"".join(file.read_bytes() for file in files if file.suffix != ".symbols")
    everything = stored + zlib.decompress(read_artifact(path).debug_table[8:])
    return [word for word in SECRETS if word in everything]


def assert_runs(module, path):
    for x in (torch.rand(5, 64), -torch.rand(3, 64)):
        np.testing.assert_allclose(Model.open(path).run(x)["output"], module(x).detach(), atol=1e-4)


def as_stripped(op):
    return replace(op, name=op.name.partition(" [")[0])


@pytest.mark.parametrize("output", [None, "shipped/out"])
@pytest.mark.parametrize("name", KINDS)
def test_names_move_to_the_symbol_file(saved, name, output):
    records = read_debug_infos(name)
    assert secrets_in(name) == list(SECRETS)
    result = strip(name, output)
    assert (result.path, result.symbols) == (output or name, f"{output or name}.symbols")
    assert secrets_in(result.path) == []
    assert_runs(saved[0], result.path)
    # A check's name is cut in the file, and the symbols have the name that an engine will print.
    cut = [replace(one, operations=tuple(map(as_stripped, one.operations))) for one in records]
    assert read_debug_infos(result.path, symbols=result.symbols) == cut
    assert Path(f"{result.path}.data").exists() == (name == "external.onnx")
    with pytest.raises(ArtifactError, match="is stripped"):
        read_debug_infos(result.path)
    if output:
        assert read_debug_infos(name) == records


@pytest.mark.parametrize("name", KINDS)
def test_symbols_from_a_build_with_other_weights_are_refused(name):
    strip(name)
    with pytest.raises(ArtifactError, match="from another build"):
        read_debug_infos(name, symbols=strip(f"other/{name}").symbols)


def test_a_symbol_file_is_never_replaced_by_another():
    strip("m.tmk", "out.tmk")
    kept = Path(strip("m.tmk", "out.tmk").symbols).read_bytes()
    with pytest.raises(ArtifactError, match="stripped already"):
        strip("out.tmk")
    with pytest.raises(UsageError, match="is not from this build"):
        strip("other/m.tmk", "out.tmk")
    assert Path("out.tmk.symbols").read_bytes() == kept
    assert read_debug_infos("out.tmk", symbols="out.tmk.symbols")


def test_the_artifact_keeps_its_records_until_the_symbols_are_safe():
    with pytest.raises(ArtifactError, match="cannot write"):
        strip("m.tmk", symbols="m.onnx/m.symbols")
    assert read_debug_infos("m.tmk")


def test_a_strip_that_failed_half_way_can_be_run_again(monkeypatch):
    def full_disk(*_):
        raise ArtifactError("no space left")

    with monkeypatch.context() as patch, pytest.raises(ArtifactError, match="no space"):
        patch.setattr(stripping, "write_asset", full_disk)
        strip("m.tmk")
    assert read_debug_infos("m.tmk") == read_debug_infos("m.tmk", symbols=strip("m.tmk").symbols)


def test_metadata_and_data_that_another_tool_wrote_are_kept(saved):
    model = onnx.load("m.onnx")
    model.metadata_props.add(key="licence", value="ours")
    model.doc_string = "for the phone"
    onnx.save(model, "theirs.onnx", save_as_external_data=True, location="theirs.onnx.data", size_threshold=200)
    strip("theirs.onnx")
    model = onnx.load("theirs.onnx", load_external_data=False)
    licences = [one.value for one in model.metadata_props if one.key == "licence"]
    assert (licences, model.doc_string) == (["ours"], "for the phone")
    assert secrets_in("theirs.onnx") == []
    assert_runs(saved[0], "theirs.onnx")


@pytest.mark.parametrize("output", [None, "shipped"])
def test_a_bundle_keeps_its_entry_points_its_state_and_the_users_files(tmp_path, output):
    release, x = save_release(tmp_path), np.ones((5, WIDTH), np.float32)
    (release / ".DS_Store").write_text("not listed")
    before, want = contents(release), Model.open(release)["tally"].run(x)["output"]
    result = strip(release, output)
    after = contents(Path(result.path))
    changed = {path for path in before | after if before.get(path) != after.get(path)}
    assert changed - {".DS_Store"} == {"encode.onnx", "tally.onnx", "manifest.json", "manifest.sha256"}
    assert (release / ".DS_Store").exists()
    np.testing.assert_array_equal(Model.open(result.path)["tally"].run(x)["output"], want)
    assert [one.identifier for one in read_debug_infos(result.path, symbols=result.symbols)] == ["encode", "tally"]


def test_a_precision_plan_leaves_a_bundle_with_the_records():
    build = read_build(read_artifact("bundle"))
    write_bundle(replace(build, table=replace(build.table, precision_plan='{"hush": "fp32"}')), "planned", {}, None)
    assert read_artifact("planned", strip("planned").symbols).table.precision_plan == '{"hush": "fp32"}'
    assert secrets_in("planned") == []


def test_damaged_weights_get_no_new_digests():
    stored = bytearray(Path("m.tmk").read_bytes())
    stored[8192] ^= 1
    Path("m.tmk").write_bytes(stored)
    with pytest.raises(ArtifactError, match="does not match its digest"):
        strip("m.tmk")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.tmk --symbols m.tmk", "must be apart"),
        ("m.tmk -o out --symbols out", "must be apart"),
        ("external.onnx -o out --symbols out.data", "must be apart"),
        ("external.onnx -o external.onnx.data", "would overwrite"),
        ("m.tmk --symbols undercover.py", "is not from this build"),
        ("bundle --symbols bundle/main.symbols", "must be apart"),
        ("bundle -o bundle/inner --symbols kept", "is inside bundle"),
        ("undercover.py", "neither a Tracemark asset"),
    ],
)
def test_no_file_is_lost_to_a_slip(tracemark, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    code, printed = tracemark("strip", *arguments.split())
    assert (code, message in printed) == (1, True), printed
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_the_command_reports_the_build(tracemark):
    report = json.loads(tracemark("strip", "m.tmk", "--symbols", "kept/m", "--json")[1])
    assert report == {"path": "m.tmk", "symbols": "kept/m", "build_id": read_artifact("m.tmk").table.build_id}
    code, printed = tracemark("strip", "m.onnx")
    assert (code, "symbols to m.onnx.symbols" in printed) == (0, True)
