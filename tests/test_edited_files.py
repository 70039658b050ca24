"""The files that people type or edit work as editors save them, and a misspelt key is named."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.helpers.bundles import sign
from tests.helpers.checkpoints import ZARR
from tracemark import ArtifactError, Converter, TracemarkError, debugging
from tracemark.backends.tensorrt.components import find_layout
from tracemark.bundles import verify
from tracemark.checkpoints import open_checkpoint
from tracemark.debugging.comparing.comparison import read_comparison
from tracemark.debugging.profiling.kernel_events import read_recording
from tracemark.debugging.profiling.timings import read_profile
from tracemark.formats.bundle.manifest import read_manifest
from tracemark.ir.text import parse_module, print_module
from tracemark.precision import Plan, Policy, Rule

RULES = [Rule("int8", kind="linear")]
ZARRAY = "zarr/model.decoder.final_layernorm.weight/.zarray"
READERS = {
    "plan.json": lambda path: str(Plan.load(path)),
    "engines.json": lambda path: find_layout(path.parent, path).components,
    "profile.json": read_profile,
    "comparison.json": read_comparison,
    "trtexec.json": read_recording,
    "bundle/manifest.json": lambda path: read_manifest(path.parent),
    "model.safetensors.index.json": lambda path: list(open_checkpoint(path)),
    "zarr/metadata.json": lambda path: list(open_checkpoint(path.parent)),
    ZARRAY: lambda path: list(open_checkpoint(path.parents[1])),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("whole"), (torch.ones(2, 64),)
    program = Converter().add_pytorch_module(nn.Linear(64, 32), inputs).convert(precision=Policy("fp32", RULES))
    program.precision_plan.save(folder / "plan.json")
    program.save_bundle(bundle := folder / "bundle")
    save_file({"w": torch.ones(1)}, folder / "café.safetensors")
    shutil.copytree(ZARR, folder / "zarr")
    documents = {
        "engines.json": {"components": {"décodeur": {"files": ["a.onnx"], "profiles": {"batch": [1, 2, 4]}}}},
        "profile.json": debugging.profile(bundle, inputs).to_json(),
        "comparison.json": debugging.compare(bundle, bundle, inputs).to_json(),
        "trtexec.json": [{"count": 2}, {"name": "layer", "averageMs": 0.5}],
        "model.safetensors.index.json": {"metadata": {}, "weight_map": {"w": "café.safetensors"}},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1, ensure_ascii=False), "utf-8")
    return folder


@pytest.fixture
def files(whole, tmp_path):
    return shutil.copytree(whole, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", READERS)
def test_a_byte_order_mark_and_windows_line_ends_change_nothing(files, name):
    text, expected = (files / name).read_text("utf-8"), READERS[name](files / name)
    # Windows PowerShell writes UTF-16 where output is redirected.
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (files / name).write_text(text, encoding, newline="\r\n")
        assert READERS[name](files / name) == expected


@pytest.mark.parametrize(
    ("name", "key", "typed"),
    [
        ("plan.json", "format", "fromat"),
        ("plan.json", "format_version", "formatVersion"),
        ("plan.json", "block_size", "blocksize"),
        ("plan.json", "kind", "Kind"),
        ("plan.json", "reason", "raeson"),
        ("engines.json", "components", "componets"),
        ("engines.json", "files", "file"),
        ("engines.json", "profiles", "PROFILES"),
        ("profile.json", "kernels", "kernals"),
        ("comparison.json", "tolerance", "tolerence"),
        ("bundle/manifest.json", "format_version", "format-version"),
        ("bundle/manifest.json", "entry_points", "entrypoints"),
        ("model.safetensors.index.json", "weight_map", "weights_map"),
        (ZARRAY, "chunks", "chunk"),
    ],
)
def test_a_misspelt_key_is_named_with_the_right_one(files, name, key, typed):
    (files / name).write_text((files / name).read_text("utf-8").replace(f'"{key}"', f'"{typed}"'), "utf-8")
    with pytest.raises(TracemarkError, match=rf"{re.escape(name)}.*{typed}. is unknown; did you mean '{key}'\?"):
        READERS[name](files / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"colour": 1}', "the key 'colour' is unknown; the keys are components, format_version"),
        ('{"components": {},\r\n}', "at line [12], column"),
        ('{"components": {"a": {"fi', "it is cut short at line 1"),
        ("\ufeff\r\n", "it is empty"),
        ('{"format_version": 2, "parts": []}', "has format version 2, and this Tracemark reads 1; upgrade"),
    ],
)
def test_a_slip_in_a_config_is_located(files, text, message):
    (files / "engines.json").write_text(text, "utf-8", newline="")
    with pytest.raises(TracemarkError, match=rf"engines\.json .*{message}"):
        find_layout(files, None)


def test_a_bundle_that_git_gave_windows_line_ends_says_so(files):
    for name in ("precision_plan.json", "manifest.json"):
        path = files / "bundle" / name
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        with pytest.raises(ArtifactError, match=f"{name}.*only given Windows line ends"):
            verify(files / "bundle")


def test_a_manifest_that_was_edited_on_windows_and_signed_again_verifies(files):
    sign(files / "bundle", b"\xef\xbb\xbf" + (files / "bundle/manifest.json").read_bytes().replace(b"\n", b"\r\n"))
    assert verify(files / "bundle").format == "bundle"


def test_ir_text_from_windows():
    text = "\n    def main(x: float32[2]):\n        y = relu(x)\n\n        return {'y': y}\n"
    assert print_module(parse_module("\ufeff" + text.replace("\n", "\r\n"))) == print_module(parse_module(text))
