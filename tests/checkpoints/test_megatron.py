"""Megatron's two backends, and the folders and archives that NeMo wraps them in."""

import gzip
import json
import random
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers.checkpoints import TORCH_DIST, ZARR, assert_holds, pack
from tracemark import ArtifactError
from tracemark.checkpoints import inflating, open_checkpoint
from tracemark.checkpoints.spans import file_span

QKV = "model.decoder.layers.self_attention.linear_qkv.weight"
backends = pytest.mark.parametrize("source", [TORCH_DIST, ZARR], ids=["torch_dist", "zarr"])


@pytest.fixture
def zarr(tmp_path):
    return shutil.copytree(ZARR, tmp_path / "zarr")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@backends
def test_what_megatron_saved(source, megatron_tensors):
    checkpoint = open_checkpoint(source)
    assert_holds(checkpoint, megatron_tensors)
    states = [f"model.decoder.layers.mlp.linear_fc2._extra_state/shard_{layer}_3" for layer in range(3)]
    assert set(checkpoint.extras) == {*states, "iteration"}
    assert (checkpoint.extras["iteration"], checkpoint.extras[states[0]] in (None, [None])) == (100, True)
    assert checkpoint.nested()["model"]["decoder"]["final_layernorm"]["weight"].shape == (8,)


@backends
@pytest.mark.parametrize("inner", ["model_weights", "weights", ""])
def test_a_nemo_folder_or_archive(tmp_path, source, inner, megatron_tensors):
    shutil.copytree(source, (folder := tmp_path / "model") / inner)
    (folder / "model_config.yaml").write_text("layers: 3\n")
    (folder / "context").mkdir()
    (folder / "context" / "tokenizer.pt").write_text("not the checkpoint's")
    assert_holds(open_checkpoint(folder), megatron_tensors)
    for mode, under in [("w", "."), ("w", ""), ("w:gz", "."), ("w:gz", "outer")]:
        assert_holds(open_checkpoint(pack(folder, tmp_path / "model.nemo", mode, under)), megatron_tensors)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.nemo"]


def test_the_latest_iteration_of_a_run(tmp_path, megatron_tensors):
    shutil.copytree(TORCH_DIST, tmp_path / "iter_0000100")
    (tmp_path / "iter_0000050").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100\n")
    assert_holds(open_checkpoint(tmp_path), megatron_tensors)


@pytest.mark.parametrize("inner", ["", "mp_rank_00"])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_nemo_with_one_file_of_weights(tmp_path, inner, mode):
    (folder := tmp_path / "model" / inner).mkdir(parents=True)
    torch.save(tensors := {"encoder.weight": torch.randn(30, 20)}, folder / "model_weights.ckpt")
    assert_holds(open_checkpoint(pack(tmp_path / "model", tmp_path / "m.nemo", mode)), tensors)


def test_model_parallel_files_are_not_guessed_at(tmp_path):
    for rank in ("mp_rank_00", "mp_rank_01"):
        (tmp_path / rank).mkdir()
        torch.save({"w": torch.ones(2)}, tmp_path / rank / "model_weights.ckpt")
    with pytest.raises(ArtifactError, match=r"model-parallel ranks \(mp_rank_00, mp_rank_01\)"):
        open_checkpoint(tmp_path)


def test_zarr_without_its_metadata_is_not_taken_for_its_common_state(zarr, megatron_tensors):
    (zarr / "metadata.json").unlink()
    assert_holds(open_checkpoint(zarr), megatron_tensors)


@pytest.mark.parametrize("lost", [f"{QKV}/.zarray", "model.decoder.layers.mlp.linear_fc2._extra_state/shard_2_3.pt"])
def test_a_lost_description_or_object_is_named_if_it_is_selected(zarr, lost):
    (zarr / lost).unlink()
    with pytest.raises(ArtifactError, match=lost.replace("/", " lacks the file ")):
        open_checkpoint(zarr)
    assert len(open_checkpoint(zarr, "model.embedding")) == 1


def test_an_unknown_backend_is_refused_by_name(zarr):
    edit_json(zarr / "metadata.json", sharded_backend="fsdp_dtensor")
    with pytest.raises(ArtifactError, match="sharded_backend 'fsdp_dtensor'"):
        open_checkpoint(zarr)


def test_a_missing_or_short_chunk_is_never_filled_in(zarr):
    (zarr / QKV / "2.1.0").write_bytes(bytes(190))
    with pytest.raises(ArtifactError, match=rf"2\.1\.0 is cut short: a chunk of '{QKV}'"):
        open_checkpoint(zarr)
    (zarr / QKV / "2.1.0").unlink()
    with pytest.raises(
        ArtifactError, match=rf"lacks the file 2\.1\.0, which holds the chunk at \[2, 12, 0\] of '{QKV}'"
    ):
        open_checkpoint(zarr)
    assert len(open_checkpoint(zarr, ["model.embedding"])) == 1


@pytest.mark.parametrize(
    ("name", "change"), [(f"{QKV}/.zarray", {"zarr_format": 3}), ("metadata.json", {"sharded_backend_version": 3})]
)
def test_a_newer_version_is_named(zarr, name, change):
    edit_json(zarr / name, **change)
    with pytest.raises(ArtifactError, match=f"{name} has format version 3, .*upgrade"):
        open_checkpoint(zarr)


@pytest.mark.parametrize("change", [{"compressor": {"id": "blosc"}}, {"dtype": ">f2"}])
def test_zarr_that_megatron_does_not_write_is_refused(zarr, change):
    edit_json(zarr / QKV / ".zarray", **change)
    with pytest.raises(ArtifactError, match=f"'{QKV}' in .* has the {next(iter(change))}"):
        open_checkpoint(zarr)


@pytest.mark.parametrize("order", ["C", "F"])
def test_zarr_chunks_that_overhang_the_edge(zarr, order):
    (array := zarr / "edge").mkdir()
    fields = {"zarr_format": 2, "shape": [3, 4], "chunks": [2, 3], "dtype": "<i4", "order": order}
    (array / ".zarray").write_text(json.dumps(fields))
    padded = torch.arange(24, dtype=torch.int32).view(4, 6)
    for row, rows in enumerate(padded.split(2)):
        for column, chunk in enumerate(rows.split(3, 1)):
            (array / f"{row}.{column}").write_bytes(chunk.numpy().tobytes(order))
    assert_holds(open_checkpoint(zarr, "edge"), {"edge": padded[:3, :4]})


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../escape", tarfile.REGTYPE, "outside the checkpoint"),
        ("/absolute", tarfile.REGTYPE, "outside the checkpoint"),
        ("link", tarfile.SYMTYPE, "'link', which is a link"),
        ("link", tarfile.LNKTYPE, "'link', which is a link"),
    ],
)
def test_a_tar_may_hold_only_files_of_its_own(tmp_path, name, kind, message):
    with tarfile.open(pack(ZARR, tmp_path / "m.nemo"), "a") as archive:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, "metadata.json"
        archive.addfile(member)
    with pytest.raises(ArtifactError, match=message):
        open_checkpoint(tmp_path / "m.nemo")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_truncated_archive_is_refused(tmp_path, mode):
    whole = (path := pack(ZARR, tmp_path / "m.nemo", mode)).read_bytes()
    used = len(whole.rstrip(b"\0"))
    for length in [*range(512, used, 512 * (9 if mode == "w" else 1)), used - 3]:
        path.write_bytes(whole[:length])
        with pytest.raises(ArtifactError, match=r"m\.nemo is .*cut short"):
            open_checkpoint(path)


def test_the_checksum_of_a_gzip_tar_is_checked(tmp_path):
    whole = bytearray((path := pack(ZARR, tmp_path / "m.nemo", "w:gz")).read_bytes())
    whole[-6] ^= 1
    path.write_bytes(whole)
    with pytest.raises(ArtifactError, match=r"m\.nemo is damaged"):
        open_checkpoint(path)


@pytest.mark.parametrize(("mode", "opening", "reading"), [("w", 0.05, 0.02), ("w:gz", 1.5, 0.3)])
def test_a_tensor_in_an_archive_is_read_without_what_comes_before(tmp_path, reads, mode, opening, reading):
    (folder := tmp_path / "model").mkdir()
    tensors = {"a": torch.randint(256, (12 << 20,), dtype=torch.uint8), "z": torch.arange(99, dtype=torch.uint8)}
    save_file(tensors, folder / "model.safetensors")
    size = pack(folder, tmp_path / "m.nemo", mode).stat().st_size
    checkpoint = open_checkpoint(tmp_path / "m.nemo")
    assert sum(count for _, count in reads) < opening * size
    reads.clear()
    assert checkpoint["z"].equal(tensors["z"])
    assert sum(count for _, count in reads) < reading * size


def test_random_access_to_gzip_streams_on_end(tmp_path, monkeypatch):
    for name, value in {"_MOST_MARKS": 8, "_OUTPUT_BYTES": 500, "_INPUT_BYTES": 100}.items():
        monkeypatch.setattr(inflating, name, value)
    chance = random.Random(0)
    data = chance.randbytes(20_000) + bytes(30_000) + chance.randbytes(9_000)
    (tmp_path / "data.gz").write_bytes(gzip.compress(data[:25_000]) + gzip.compress(data[25_000:]) + bytes(10))
    inflated = inflating.Inflated(file_span(str(tmp_path / "data.gz")), inflating.GZIP)
    for _ in range(100):
        offset, buffer = chance.randrange(60_000), memoryview(bytearray(chance.randrange(3000)))
        assert buffer[: inflated.read_into(offset, buffer)] == data[offset : offset + len(buffer)]
    assert 1 < len(inflated._marks) <= 8
