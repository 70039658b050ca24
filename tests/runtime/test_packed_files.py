"""An asset holds the files that it was saved with."""

import gc
from dataclasses import replace
from functools import partial

import pytest
import torch

from tracemark import ArtifactError, Converter, TracemarkError, UsageError
from tracemark.backends.build import read_build
from tracemark.backends.writers.asset import write_asset
from tracemark.debugging import inspect, strip
from tracemark.formats.artifact import PackedFile
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model


@pytest.fixture(scope="module")
def program():
    return Converter().add_pytorch_module(torch.nn.Linear(2, 2), torch.ones(1, 2)).convert(check=False)


@pytest.fixture
def asset(program, tmp_path):
    (tmp_path / "words/deep").mkdir(parents=True)
    (tmp_path / "words/deep/b.txt").write_bytes(b"deep words")
    (tmp_path / "words/empty").write_bytes(b"")
    (tmp_path / "labels.txt").write_bytes(b"cat\r\ndog")
    program.save_asset(tmp_path / "m.tmk", files={"labels": tmp_path / "labels.txt", "../x": tmp_path / "words"})
    return tmp_path / "m.tmk"


def assert_has_files(path):
    files = Model.open(path, verify=True).files
    gc.collect()
    assert (files["labels"].name, files["labels"].read_bytes()) == ("labels.txt", b"cat\r\ndog")
    assert [(files["../x"] / name).read_bytes() for name in ("deep/b.txt", "empty")] == [b"deep words", b""]


def test_the_files_outlive_their_sources_and_the_model(asset):
    (asset.parent / "labels.txt").unlink()
    assert_has_files(asset)
    assert inspect(asset).files == {"labels": "labels.txt", "../x": "words"}


def test_stripping_keeps_them(asset):
    assert_has_files(strip(asset, asset.with_name("bare.tmk"), symbols=asset.with_name("m.symbols")).path)


def test_damage_to_one_is_found(asset):
    asset.write_bytes(asset.read_bytes().replace(b"deep words", b"deep wordz"))
    with pytest.raises(ArtifactError, match="does not match its digest"):
        Model.open(asset)


@pytest.mark.parametrize("paths", [["../up"], ["/root"], ["a", "b"], ["a", "a"]])
def test_a_path_cannot_lead_out_or_clash(asset, paths):
    files = tuple(PackedFile("role", path, partial(bytes, 1)) for path in paths)
    write_asset(replace(read_build(open_artifact(asset)), files=files), bad := asset.with_name("bad.tmk"))
    with pytest.raises(ArtifactError, match="is damaged"):
        Model.open(bad)


def test_too_much_is_refused_and_so_is_the_asset_itself(program, asset):
    with asset.with_name("large").open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(UsageError, match="at most 256 MiB"):
        program.save_asset(asset, files={"large": asset.with_name("large")})
    with pytest.raises(TracemarkError, match=r"m\.tmk"):
        program.save_asset(asset, files={"itself": asset})
    assert_has_files(asset)
