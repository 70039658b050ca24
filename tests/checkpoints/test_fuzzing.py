"""Whatever is done to a checkpoint, it is either read or refused by name."""

import shutil
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers.checkpoints import TORCH_DIST, ZARR, pack
from tests.helpers.damage import Outcomes, mutated, mutated_json, rounds
from tracemark.checkpoints import open_checkpoint

TENSORS = {"a.weight": torch.ones(2, 3), "b": torch.arange(3)}
STATE = {"model": TENSORS | {"wide": torch.ones(1).expand(4)}, "notes": [{"seen": {1, 2}}, (b"raw", 0.5)]}


@pytest.fixture
def outcomes():
    yield (outcomes := Outcomes())
    assert outcomes.read and outcomes.refused


def read_all(outcomes, path):
    with outcomes.of(naming=path.name):
        checkpoint = open_checkpoint(path)
        for key in checkpoint:
            assert checkpoint[key].shape == checkpoint.info(key).shape
        dict(checkpoint.extras)


def test_the_pickle_in_an_archive(tmp_path, outcomes):
    torch.save(STATE, path := tmp_path / "m.pt")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for chance in rounds(150):
        with zipfile.ZipFile(path, "w", chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as archive:
            for name, content in members.items():
                archive.writestr(name, mutated(chance, content) if name.endswith(".pkl") else content)
        read_all(outcomes, path)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_a_torch_save_file(tmp_path, outcomes, options):
    torch.save(STATE, path := tmp_path / "m.pt", **options)
    whole = path.read_bytes()
    for chance in rounds(80):
        path.write_bytes(mutated(chance, whole))
        read_all(outcomes, path)


def test_a_safetensors_header(tmp_path, outcomes):
    save_file(TENSORS, path := tmp_path / "m.safetensors", {"format": "pt"})
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    for chance in rounds(120):
        header = mutated_json(chance, whole[8:end])
        path.write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
        read_all(outcomes, path)


@pytest.mark.parametrize(
    ("source", "pattern", "change"),
    [(TORCH_DIST, ".metadata", mutated), (ZARR, "*/.zarray", mutated_json), (ZARR, "metadata.json", mutated_json)],
)
def test_what_describes_a_folder(tmp_path, outcomes, source, pattern, change):
    folder = shutil.copytree(source, tmp_path / "weights")
    for chance in rounds(20):
        whole = (path := chance.choice(sorted(folder.glob(pattern)))).read_bytes()
        path.write_bytes(change(chance, whole))
        read_all(outcomes, folder)
        path.write_bytes(whole)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar(tmp_path, outcomes, mode):
    (tmp_path / "inside").mkdir()
    torch.save(TENSORS, tmp_path / "inside" / "model_weights.ckpt")
    whole = (path := pack(tmp_path / "inside", tmp_path / "m.nemo", mode)).read_bytes()
    read_all(outcomes, path)
    for chance in rounds(100):
        path.write_bytes(mutated(chance, whole[:2048]) + whole[2048:])
        read_all(outcomes, path)
