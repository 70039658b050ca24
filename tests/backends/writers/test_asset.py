import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.damage import flipped, with_index
from tracemark import ArtifactError, Converter, UsageError
from tracemark.backends.build import read_build
from tracemark.backends.writers.asset import write_asset
from tracemark.debugging import read_debug_infos, strip
from tracemark.formats.asset.container import open_asset
from tracemark.formats.asset.index import Needs, SegmentKind
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model


@pytest.fixture(scope="module")
def parts():
    embedding, head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
    head.weight = embedding.weight
    converter = Converter().add_pytorch_module(embedding, (torch.tensor([1, 2]),), entrypoint_name="embed")
    return embedding.weight, converter.add_pytorch_module(
        head, (torch.ones(1, 2, 64),), entrypoint_name="head"
    ).convert()


@pytest.fixture
def path(parts, tmp_path):
    parts[1].save_asset(tmp_path / "m.tmk")
    return tmp_path / "m.tmk"


def test_entry_points_share_one_copy_of_the_weights(parts, path):
    weight, model = parts[0].detach(), Model.open(path)
    assert path.stat().st_size < 1.1 * weight.nbytes
    rows = model["embed"].run([7, 9])["output"]
    np.testing.assert_allclose(model["head"].run(rows[None])["output"][0], weight[[7, 9]] @ weight.T, atol=1e-4)
    assert [record.identifier for record in read_debug_infos(path)] == ["embed", "head"] == list(model.entrypoint_names)
    with pytest.raises(UsageError, match="choose an entry point"):
        model.run([7, 9])


def test_every_segment_is_aligned_and_has_its_digest(path):
    asset = open_asset(path)
    kinds = [SegmentKind.WEIGHT, SegmentKind.GRAPH, SegmentKind.GRAPH, SegmentKind.DEBUG_TABLE]
    assert [segment.kind for segment in asset.index.segments] == kinds
    for segment in asset.index.segments:
        assert segment.offset % 64 == 0
        assert hashlib.sha256(asset.data[segment.offset : segment.end]).digest() == segment.sha256


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_large_file_is_mapped_until_the_model_is_closed(tmp_path):
    path = tmp_path / "m.tmk"
    Converter().add_pytorch_module(nn.Embedding(40_000, 64), (torch.tensor([1, 2]),)).convert().save_asset(path)
    model = Model.open(path, low_memory=True)
    assert str(path) in Path("/proc/self/maps").read_text()
    model.close()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_link_from_another_folder_loads(path, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "link.tmk").symlink_to(path)
    assert Model.open(tmp_path / "cache" / "link.tmk")["embed"].run([0, 1])["output"].shape == (2, 64)


def test_saving_over_a_loaded_asset_does_not_disturb_it(path):
    model = Model.open(path)
    before = model["embed"].run([3, 4])["output"]
    Converter().add_pytorch_module(nn.ReLU(), (torch.ones(2),)).convert().save_asset(path)
    np.testing.assert_array_equal(model["embed"].run([3, 4])["output"], before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"PK" + data[2:], "neither a Tracemark asset nor"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:4] + b"\x09" + data[5:], "format version 9"),
        (lambda data: flipped(data, 80), "index does not match"),
        (lambda data: flipped(data, data.index(b"FusedMatMul")), "segment 'head' does not match"),
        (lambda data: flipped(data, -3), "segment 'debug table' does not match"),
    ],
)
def test_damage_is_reported_with_the_files_name(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ArtifactError, match=rf"m\.tmk .*{message}"):
        Model.open(path)


def test_the_provider_and_the_oldest_runtime_are_stored_and_outlive_stripping(path, tmp_path):
    plain = open_artifact(path)
    assert (plain.oldest_onnxruntime, plain.provider) == ("1.24", "")
    write_asset(replace(read_build(plain), provider="CUDAExecutionProvider"), tmp_path / "cuda.tmk")
    strip(tmp_path / "cuda.tmk", tmp_path / "bare.tmk")
    bare = open_artifact(tmp_path / "bare.tmk")
    assert (bare.oldest_onnxruntime, bare.provider) == ("1.24", "CUDAExecutionProvider")


@pytest.mark.parametrize("needs", [Needs("new"), Needs("1"), Needs("1.24 or so"), Needs(provider="two words")])
def test_needs_that_name_no_release_or_provider_are_damage(path, needs):
    path.write_bytes(with_index(path, lambda index: {"needs": needs}))
    with pytest.raises(ArtifactError, match=r"m\.tmk is damaged: .* is not (a release|the name of a provider)"):
        Model.open(path)
