"""Each kind of file, damaged in each usual way, is refused with its name and the cause."""

import hashlib
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.helpers.bundles import manifest_of, sign
from tests.helpers.damage import flipped, save_with_segment, signed_asset, with_index
from tracemark import ArtifactError, Converter, InputError, debugging
from tracemark.bundles import verify
from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.formats.asset.container import open_asset
from tracemark.formats.asset.index import Segment, SegmentKind, encode_index
from tracemark.formats.debug_table import DebugTable, encode_debug_table
from tracemark.runtime import Model
from tracemark.signatures.signature import SizeRange

X = np.ones((2, 40), np.float32)
UPGRADE = "has format version 9, and this Tracemark reads [12]; upgrade Tracemark"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, layer = tmp_path_factory.mktemp("whole"), nn.Linear(40, 32)
    converter = Converter().add_pytorch_module(layer, (torch.from_numpy(X),))
    (program := converter.convert()).save_asset(folder / "m.tmk")
    program.save_onnx(folder / "m.onnx")
    program.save_bundle(folder / "bundle")
    converter.convert(precision="int8").precision_plan.save(folder / "plan.json")
    Converter().add_pytorch_module(Counter(), (torch.ones(3),)).convert().save_asset(folder / "tiny.tmk")
    debugging.strip(folder / "m.tmk", folder / "bare.tmk", symbols=folder / "m.symbols")
    np.savez(folder / "x.npz", X)
    (folder / "profile.json").write_text(json.dumps(debugging.profile(folder / "m.tmk", [X]).to_json()))
    comparison = debugging.compare(folder / "m.tmk", folder / "m.tmk", [X])
    (folder / "comparison.json").write_text(json.dumps(comparison.to_json()))
    torch.export.save(torch.export.export(layer, (torch.from_numpy(X),)), folder / "m.pt2")
    save_file(layer.state_dict(), folder / "m.safetensors")
    torch.save(layer.state_dict(), folder / "m.pt")
    return folder


@pytest.fixture
def files(whole, tmp_path):
    return shutil.copytree(whole, tmp_path, dirs_exist_ok=True)


ON_ARTIFACTS = [
    *("inspect {}", "explain {} weight", "diff bare.tmk {} --symbols m.symbols", "report {}", "strip {} -o out"),
    *("run {} --inputs x.npz", "run {} --inputs x.npz --check-finite", "profile {} --inputs x.npz"),
    "compare {} {} --inputs x.npz",
]
COMMANDS = {
    "m.tmk": [*ON_ARTIFACTS, "verify {}"],
    "m.onnx": ON_ARTIFACTS,
    "bundle/manifest.json": [*ON_ARTIFACTS, "verify {}", "engines bundle -o engines"],
    "m.symbols": ["inspect bare.tmk --symbols {}", "run bare.tmk --inputs x.npz --symbols {}"],
    "plan.json": ["convert m.pt2 -o out.tmk --precision {}"],
    "profile.json": ["report m.tmk --profile {}"],
    "comparison.json": ["report m.tmk --comparison {}"],
    "x.npz": ["run m.tmk --inputs {}"],
    "m.safetensors": ["checkpoint {}", "check m.pt2 --weights {}"],
    "m.pt": ["checkpoint {}"],
}
DAMAGES = {
    "empty": (lambda data: b"", "is empty"),
    "half": (lambda data: data[: len(data) // 2], "cut short|is damaged"),
    "pointer": (lambda data: POINTER, "Git LFS pointer"),
    "page": (lambda data: b"<!DOCTYPE html>\n<html><body>404 Not Found</body></html>", "it is a web page"),
    "zeros": (lambda data: bytes(len(data)), "it is filled with zeros"),
}


def assert_refused(tracemark, files, name, content, cause):
    sign(files / "bundle", content) if "/" in name else (files / name).write_bytes(content)
    for command in COMMANDS[name]:
        status, printed = tracemark(*command.replace("{}", name).split())
        assert status == (2 if command.startswith("diff") else 1), (command, printed)
        assert name in printed and re.search(cause, printed), (command, printed)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_names_the_file_and_the_cause(tracemark, files, name, damage):
    change, cause = DAMAGES[damage]
    assert_refused(tracemark, files, name, change((files / name).read_bytes()), cause)


@pytest.mark.parametrize("name", [name for name in COMMANDS if not name.endswith((".npz", ".pt", ".safetensors"))])
def test_a_newer_format_says_to_upgrade(tracemark, files, name):
    data = (files / name).read_bytes()
    is_binary = data.startswith(b"TMK")
    newer = data[:4] + b"\x09" + data[5:] if is_binary else re.sub(rb'("format_version": ?)1', rb"\g<1>9", data)
    assert_refused(tracemark, files, name, newer, UPGRADE)


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("m.tmk", "m.symbols", "it is a symbol file"),
        ("m.onnx", "m.safetensors", "it is a safetensors file"),
        ("m.onnx", "m.pt2", "it is a zip archive"),
        ("m.symbols", "m.tmk", "it is a Tracemark asset"),
        ("plan.json", "m.onnx", "it is an ONNX model"),
        ("plan.json", "profile.json", "its format is 'profile'"),
        ("m.pt", "m.tmk", "it is a Tracemark asset"),
        ("x.npz", "plan.json", "it is JSON"),
    ],
)
def test_a_file_of_another_kind_is_told_apart(tracemark, files, name, other, cause):
    assert_refused(tracemark, files, name, (files / other).read_bytes(), cause)


@pytest.mark.sweep
def test_verify_catches_a_flip_in_every_byte_of_an_asset(tracemark, files):
    data = (path := files / "tiny.tmk").read_bytes()
    assert {segment.kind for segment in open_asset(path).index.segments} == {0, 1, 2}
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(data):
            file.seek(position)
            file.write(bytes([byte ^ (1 << position % 8)]))
            with pytest.raises(ArtifactError, match=r"tiny\.tmk"):
                verify(path)
            file.seek(position)
            file.write(bytes([byte]))
    assert tracemark("verify", path)[0] == 0


@pytest.mark.parametrize("name", ["tiny.tmk", "m.onnx", "m.symbols"])
def test_a_file_that_is_cut_anywhere_says_so(files, name):
    data = (path := files / name).read_bytes()
    for length in (*range(1, 60), *range(60, len(data), 61), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ArtifactError, match=f"{name}.*cut short"):
            debugging.inspect(files / "bare.tmk", symbols=path) if name == "m.symbols" else Model.open(path)


def test_loading_checks_the_weights_unless_told_not_to(files):
    data, asset = (path := files / "m.tmk").read_bytes(), open_asset(files / "bare.tmk")
    assert asset.index.segments[0].kind == SegmentKind.WEIGHT
    path.write_bytes(flipped(data, len(data) - len(open_asset(path).data)))
    Model.open(path, verify=False).close()
    for job in (Model.open, debugging.inspect, debugging.strip, lambda path: debugging.diff(path, path)):
        with pytest.raises(ArtifactError, match="segment 'weight' does not match its digest"):
            job(path)


def changed(field, **changes):
    """Edits the first of an index's parts, routes or segments."""
    return lambda index: {field: (replace(getattr(index, field)[0], **changes), *getattr(index, field)[1:])}


def with_input(sizes=(), **changes):
    def edit(index):
        signature = replace(index.routes[0].signature, sizes=sizes)
        signature = replace(signature, inputs=(replace(signature.inputs[0], **changes), *signature.inputs[1:]))
        return changed("routes", signature=signature)(index) | changed("parts", signature=signature)(index)

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda index: {"routes": ()}, "it has no entry point"),
        (lambda index: {"routes": index.routes * 2}, "two entry points named 'main'"),
        (lambda index: {"segments": index.segments[:-1]}, "it has no debug table"),
        (lambda index: {"states": ((index.states[0][0], 0),)}, "no segment holds the state"),
        (changed("parts", segment=99), "no segment holds the part 'main'"),
        (changed("segments", kind=9), "no segment holds the part 'main'"),
        (changed("segments", offset=64), "overlap"),
        (changed("segments", length=2**63), "cut short"),
        (changed("routes", steps=()), "no part gives the output"),
        (with_input(dtype="real"), "unknown dtype 'real'"),
        (with_input(shape=("open('x')",)), "is not a size expression"),
        (with_input(shape=("n + 1",)), "is not about the sizes"),
    ],
)
@pytest.mark.parametrize("opening", [verify, Model.open, debugging.read_debug_infos])
def test_an_index_must_make_sense_behind_its_digest(files, edit, cause, opening):
    (files / "bad.tmk").write_bytes(with_index(files / "tiny.tmk", edit))
    with pytest.raises(ArtifactError, match=rf"bad\.tmk is .*{cause}"):
        opening(files / "bad.tmk")


@pytest.mark.parametrize(
    ("kind", "edit", "cause"),
    [
        (SegmentKind.GRAPH, lambda graph: graph.replace(b"\x04data", b"\x04mine"), "a weight lies outside the data"),
        (SegmentKind.GRAPH, lambda graph: graph.replace(b"input", b"other"), "there is no input 'input'"),
        (SegmentKind.DEBUG_TABLE, lambda table: table + b"\0", "other bytes follow its end"),
        (
            SegmentKind.DEBUG_TABLE,
            lambda table: encode_debug_table(DebugTable((DebugInfoRecord("other", ()),))),
            "records are not those of its parts",
        ),
    ],
)
def test_verify_reads_what_the_segments_hold(files, kind, edit, cause):
    save_with_segment(files / "m.tmk", files / "bad.tmk", kind, edit)
    with pytest.raises(ArtifactError, match=rf"bad\.tmk.*{cause}"):
        verify(files / "bad.tmk")


@pytest.mark.parametrize("axis", ["n // 0", "0 * n", "n & 0.5"])
def test_an_axis_that_has_no_value_is_refused_at_the_call(files, axis):
    edit = with_input((SizeRange("n", None, None, None),), shape=(axis,))
    (files / "bad.tmk").write_bytes(with_index(files / "tiny.tmk", edit))
    with pytest.raises(InputError, match="has no such value"):
        Model.open(files / "bad.tmk").run(np.ones(3, np.float32))


def test_what_a_later_release_may_add_is_passed_over(files):
    asset = open_asset(files / "m.tmk")
    later = Segment(200, "later", len(asset.data), 3, hashlib.sha256(b"new").digest())
    index = encode_index(replace(asset.index, segments=(*asset.index.segments, later)))
    (files / "later.tmk").write_bytes(signed_asset(index, bytes(asset.data) + b"new"))
    sign(files / "bundle", json.dumps(manifest_of(files / "bundle") | {"x-later": [1]}).encode())
    expected = Model.open(files / "m.tmk").run(X)["output"]
    for name in ("later.tmk", "bundle"):
        np.testing.assert_allclose(Model.open(files / name, verify=True).run(X)["output"], expected, atol=1e-5)


def test_an_onnx_file_whose_outputs_were_changed_does_not_run(files):
    model = onnx.load(files / "m.onnx")
    model.graph.output.insert(0, model.graph.input[0])
    onnx.save(model, files / "m.onnx")
    with pytest.raises(ArtifactError, match=r"changed after it was saved: the outputs are \['input', 'output'\]"):
        Model.open(files / "m.onnx")
    assert debugging.read_debug_infos(files / "m.onnx")[0].operations
