"""safetensors and torch.save, alone or with an index."""

import argparse
import json
import os
import pickle
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.helpers.checkpoints import assert_holds
from tracemark import ArtifactError, UsageError
from tracemark.checkpoints import blocks, open_checkpoint

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.complex64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def assorted():
    tensors = {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in DTYPES}
    return tensors | {"scalar": torch.tensor(2.5), "nothing": torch.empty(0, 4)}


def save_legacy(state, path):
    torch.save(state, path, _use_new_zipfile_serialization=False)


def save_shards(folder, save, suffix):
    shards = {f"one{suffix}": {"a.weight": torch.randn(4, 3)}, f"two{suffix}": {"b.weight": torch.randn(2)}}
    for name, tensors in shards.items():
        save(tensors, folder / name)
    weight_map = {key: name for name, tensors in shards.items() for key in tensors}
    (folder / f"model{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return {key: tensor for tensors in shards.values() for key, tensor in tensors.items()}


@pytest.mark.parametrize("save", [save_file, torch.save, save_legacy])
def test_the_content_decides_the_format(tmp_path, save):
    tensors = assorted()
    if save is save_legacy:
        tensors = {key: one for key, one in tensors.items() if "float8" not in key and "uint16" not in key}
    save(tensors, tmp_path / "weights")
    assert_holds(open_checkpoint(tmp_path / "weights"), tensors)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize("staged_bytes", [16, 1 << 20])
def test_views_of_one_storage(tmp_path, monkeypatch, save, staged_bytes):
    monkeypatch.setattr(blocks, "_MOST_STAGED_BYTES", staged_bytes)
    base = torch.randn(6, 7, 3)
    views = {"all": base, "turned": base.permute(2, 0, 1), "part": base[1::2, 2:5, 1], "wide": base[0, 0].expand(4, 3)}
    save(views | {"parameter": nn.Parameter(base[2])}, tmp_path / "m.pt")
    assert_holds(open_checkpoint(tmp_path / "m.pt"), views | {"parameter": base[2]})


def test_a_torch_archive_that_was_zipped_again(tmp_path):
    torch.save(tensors := assorted(), tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_holds(open_checkpoint(tmp_path / "z.pt"), tensors)


@pytest.mark.parametrize("wrapper", ["state_dict", "model"])
def test_a_wrapped_state_dict_has_its_own_keys(tmp_path, wrapper):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    saved = {"epoch": 3, wrapper: model.state_dict(), "optimizer": optimizer.state_dict(), "args": argparse.Namespace()}
    torch.save(saved, path := tmp_path / "last.ckpt")
    checkpoint = open_checkpoint(path)
    assert_holds(checkpoint, model.state_dict())
    assert (checkpoint.extras["epoch"], checkpoint.extras["args"]) == (3, "<argparse.Namespace>")
    assert list(open_checkpoint(path, [wrapper])) == list(checkpoint)
    assert list(open_checkpoint(path, "0")) == ["0.weight", "0.bias"]
    assert "optimizer.state.0.exp_avg" in open_checkpoint(path, ["optimizer"])
    nested = checkpoint.nested()
    assert nested["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]
    assert nested["optimizer"]["state"][0]["exp_avg"].equal(saved["optimizer"]["state"][0]["exp_avg"])
    assert list(nested[wrapper]) == list(model.state_dict())


@pytest.mark.parametrize(("save", "suffix"), [(save_file, ".safetensors"), (torch.save, ".bin")])
def test_shards_with_an_index(tmp_path, save, suffix):
    tensors = save_shards(tmp_path, save, suffix)
    assert_holds(open_checkpoint(tmp_path), tensors)
    assert_holds(open_checkpoint(tmp_path / f"model{suffix}.index.json"), tensors)
    (tmp_path / f"two{suffix}").unlink()
    assert list(open_checkpoint(tmp_path, ["a"])) == ["a.weight"]
    with pytest.raises(ArtifactError, match=rf"lacks the file two{suffix}, which holds 'b.weight'"):
        open_checkpoint(tmp_path)
    (tmp_path / f"two{suffix}").write_text(POINTER)
    with pytest.raises(ArtifactError, match=rf"two{suffix} is a Git LFS pointer"):
        open_checkpoint(tmp_path)
    save({"other": torch.ones(1)}, tmp_path / f"two{suffix}")
    with pytest.raises(ArtifactError, match=rf"puts 'b.weight' in two{suffix}, which does not hold it"):
        open_checkpoint(tmp_path)


def test_links_in_a_folder_are_followed(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    tensors = save_shards(blobs, save_file, ".safetensors")
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert_holds(open_checkpoint(snapshot), tensors)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "a/../../outside", "..\\outside", "C:outside"])
def test_an_index_cannot_name_a_file_outside(tmp_path, name):
    save_file({"w": torch.ones(1)}, tmp_path / "outside")
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name.format(tmp_path)}}))
    with pytest.raises(ArtifactError, match="outside the checkpoint"):
        open_checkpoint(folder)


class Attributes(dict):
    pass


def test_a_subclass_of_dict_keeps_its_items_and_bytes_stay_bytes(tmp_path):
    state = Attributes(w=torch.randn(3))
    for saved in (state, {"state_dict": state, "notes": Attributes(raw=b"a\xff", none=b"")}):
        torch.save(saved, tmp_path / "m.pt")
        assert_holds(checkpoint := open_checkpoint(tmp_path / "m.pt"), state)
    assert dict(checkpoint.extras) == {"notes.raw": b"a\xff", "notes.none": b""}


@pytest.mark.parametrize(("name", "first"), [("shard-00001-model-00001-of-00001", 0), ("renamed", 2)])
def test_one_ranks_pieces_do_not_pass_for_whole_tensors(tmp_path, name, first):
    def saved(name, first):
        places = json.dumps({"w": {"saved_offsets": [first]}})
        save_file({"w": torch.ones(2)}, tmp_path / f"{name}.safetensors", {"DCP_SHARDING_INFO": places})
        return tmp_path / f"{name}.safetensors"

    assert list(open_checkpoint(saved("model-00001-of-00001", 0))) == ["w"]
    with pytest.raises(ArtifactError, match=f"{name}.safetensors holds one rank's pieces"):
        open_checkpoint(saved(name, first))


def test_a_file_shorter_than_a_tar_header_is_whole(tmp_path):
    save_file(tensors := {"w": torch.ones(1)}, tmp_path / "m.safetensors")
    assert_holds(open_checkpoint(tmp_path / "m.safetensors"), tensors)


def test_a_selection_is_not_written_over_its_own_file(tmp_path):
    save_file(tensors := assorted(), tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="would overwrite"):
        open_checkpoint(tmp_path, "scalar").save_safetensors(tmp_path / "model.safetensors")
    assert_holds(open_checkpoint(tmp_path), tensors)


def test_nothing_in_a_pickle_runs(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for save in (torch.save, save_legacy):
        save({"w": torch.ones(2), "call": Call()}, tmp_path / "m.pt")
        checkpoint = open_checkpoint(tmp_path / "m.pt")
        assert (list(checkpoint), checkpoint.extras["call"]) == (["w"], f"<{os.mkdir.__module__}.mkdir>")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Call()))
    with pytest.raises(ArtifactError, match=r"\.metadata is damaged"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), "holds a pickled torch.nn.modules.linear.Linear"),
        (lambda: {"model": nn.Linear(2, 2), "epoch": 3}, "'model' in .* holds a pickled torch.nn.modules.linear"),
        (lambda: torch.ones(2), "holds a single value"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "'w' in .* is not a plain dense tensor"),
        (lambda: {"w": torch.ones(2, device="meta")}, "'w' in .* is not a plain dense tensor"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex64).conj()}, "'w' in .* is not a plain dense tensor"),
        (lambda: {"a": {"b": torch.ones(1)}, "a.b": torch.ones(1)}, "two entries with the key 'a.b'"),
        (lambda: (loop := {}).update(again=loop) or loop, "cannot be read as a state dict"),
    ],
)
def test_what_is_no_state_dict_is_refused(tmp_path, make, message):
    torch.save(make(), tmp_path / "m.pt")
    with pytest.raises(ArtifactError, match=message):
        open_checkpoint(tmp_path / "m.pt")


@pytest.mark.parametrize("save", [save_file, torch.save, save_legacy])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, save):
    save({"a": torch.randn(40), "b": torch.randn(30)}, path := tmp_path / "cut.bin")
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ArtifactError, match=r"cut\.bin"):
            open_checkpoint(path)


@pytest.mark.parametrize("save", [save_file, torch.save, save_legacy])
def test_damage_anywhere_raises_no_other_error(tmp_path, save):
    save({"a": torch.randn(2, 3), "b": torch.ones(3)}, path := tmp_path / "m.bin")
    whole, refused = path.read_bytes(), 0
    for position in range(0, len(whole), 3):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 5]) + whole[position + 1 :])
        try:
            dict(open_checkpoint(path))
        except ArtifactError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [4, 12]}, "'b' overlaps"),
        ({"data_offsets": [12, 16]}, "'b' leaves a gap"),
        ({"shape": [3]}, "'b' has 8 bytes for the shape"),
        ({"dtype": "F4"}, "'b' in .* has the dtype F4"),
    ],
)
def test_a_safetensors_header_must_agree_with_itself(tmp_path, change, message):
    a, b = ({"dtype": "F32", "shape": [2], "data_offsets": [start, start + 8]} for start in (0, 8))
    header = json.dumps({"a": a, "b": b | change}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(ArtifactError, match=message):
        open_checkpoint(tmp_path)


def test_a_header_that_claims_too_few_bytes_does_not_shift_the_tensors(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"  " + bytes(8))
    with pytest.raises(ArtifactError, match="goes on for 2 bytes after its last tensor"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b"weight", b"height", r"data\.pkl does not match its checksum"), (b"3\nPK", b"99PK", "format version 99")],
)
def test_a_torch_archive_is_checked_before_it_is_unpickled(tmp_path, old, new, message):
    torch.save({"weight": torch.ones(2)}, path := tmp_path / "m.pt")
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ArtifactError, match=rf"m\.pt .*{message}"):
        open_checkpoint(path)


@pytest.mark.parametrize("save", [save_file, torch.save, save_legacy])
def test_only_the_selected_bytes_are_read(tmp_path, reads, save):
    save({"small": torch.ones(4), "large": torch.ones(1 << 18)}, tmp_path / "m.bin")
    checkpoint = open_checkpoint(tmp_path / "m.bin")
    assert ("large" in checkpoint, checkpoint.info("large").nbytes, checkpoint["small"].sum()) == (True, 1 << 20, 4)
    assert sum(count for _, count in reads) < 1 << 17


def test_a_damaged_tensor_of_an_archive_is_refused(tmp_path):
    torch.save({"good": torch.ones(4), "bad": (bad := torch.arange(64.0))}, path := tmp_path / "m.pt")
    path.write_bytes(path.read_bytes().replace(bad.numpy().tobytes(), (-bad).numpy().tobytes()))
    assert open_checkpoint(path)["good"].sum() == 4
    with pytest.raises(ArtifactError, match=r"m\.pt is damaged: .* does not match its checksum"):
        open_checkpoint(path)["bad"]


def test_a_copy_that_keeps_the_size_and_the_time_is_noticed(tmp_path):
    save_file({"w": torch.ones(4)}, path := tmp_path / "m.safetensors")
    checkpoint, old = open_checkpoint(path), path.stat()
    save_file({"w": torch.zeros(4)}, path)
    while path.stat().st_mtime_ns != old.st_mtime_ns or path.stat().st_ctime_ns == old.st_ctime_ns:
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    with pytest.raises(ArtifactError, match="has changed since"):
        checkpoint["w"]


def test_each_lookup_is_a_fresh_tensor_from_an_unchanged_file(tmp_path):
    save_file({"w": torch.ones(4)}, tmp_path / "m.safetensors")
    checkpoint = open_checkpoint(tmp_path)
    checkpoint["w"].zero_()
    assert checkpoint["w"].sum() == 4
    save_file({"w": torch.ones(5)}, tmp_path / "m.safetensors")
    with pytest.raises(ArtifactError, match="has changed since"):
        checkpoint["w"]


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_key_cannot_make_a_file_pass_for_a_tar(tmp_path, save):
    for shift in range(5):
        save({(key := "x" * shift + "ustar" * 80): torch.ones(1)}, tmp_path / "m.bin")
        assert list(open_checkpoint(tmp_path / "m.bin")) == [key]


def test_a_folder_named_weights_need_not_hold_them(tmp_path):
    (tmp_path / "weights").mkdir()
    save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    assert list(open_checkpoint(tmp_path)) == ["w"]


def test_a_folder_must_say_which_weights_it_means(tmp_path):
    with pytest.raises(ArtifactError, match="there is no file or folder"):
        open_checkpoint(tmp_path / "absent")
    with pytest.raises(ArtifactError, match="holds no checkpoint"):
        open_checkpoint(tmp_path)
    for name in ("a.pt", "b.pt"):
        torch.save({}, tmp_path / name)
    with pytest.raises(ArtifactError, match=r"name one of: a\.pt, b\.pt"):
        open_checkpoint(tmp_path)
    save_file({"w": torch.ones(1)}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(ArtifactError, match=r"but not its \.index\.json"):
        open_checkpoint(tmp_path)
    with pytest.raises(UsageError, match="keys are strings"):
        open_checkpoint(tmp_path, [0])


def test_written_safetensors_are_read_by_its_library(tmp_path):
    torch.save(tensors := assorted(), tmp_path / "m.pt")
    open_checkpoint(tmp_path / "m.pt").save_safetensors(tmp_path / "out.safetensors")
    assert_holds(open_checkpoint(tmp_path / "m.pt"), load_file(tmp_path / "out.safetensors"))
    assert_holds(open_checkpoint(tmp_path / "out.safetensors"), tensors)
