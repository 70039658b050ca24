import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.helpers.bundles import (
    WIDTH,
    cache_snapshot,
    converted,
    edit_manifest,
    manifest_of,
    replace_file,
    save_release,
    sign,
)
from tracemark import ArtifactError, UsageError
from tracemark.bundles import Verification, verify
from tracemark.formats import verification
from tracemark.formats.asset.container import open_asset
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model

needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_release(tmp_path_factory.mktemp("bundle"))


@pytest.fixture
def release(original, tmp_path):
    return shutil.copytree(original, tmp_path / "release")


@pytest.fixture
def asset(tmp_path):
    converted()[1].save_asset(tmp_path / "m.tmk")
    return tmp_path / "m.tmk"


def flip(path, position=0):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def rejects(path, message, digest=None):
    with pytest.raises(ArtifactError, match=message) as caught:
        verify(path, digest=digest)
    assert path.name in str(caught.value)


def test_a_whole_bundle_gives_the_digest_to_publish(release):
    digest = hashlib.sha256((release / "manifest.json").read_bytes()).hexdigest()
    expected = Verification(str(release), "bundle", digest, 8, manifest_of(release)["total_bytes"])
    assert verify(release) == verify(release / "manifest.json", digest=f"SHA256:{digest.upper()}\n") == expected


@pytest.mark.parametrize("path", ["tally.onnx", "encode.onnx.data", "states/total.bin", "tokenizer/vocab.txt"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip, "has changed: its SHA-256"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0"), "has changed: it has grown"),
        (lambda path: os.truncate(path, 2), "is truncated: it has 2 of"),
        (os.unlink, "is missing$"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "is missing: it is a link to nothing"),
        (lambda path: (path.unlink(), path.symlink_to(path.name)), "cannot be read"),
        (lambda path: (path.unlink(), path.mkdir()), "is not a regular file"),
    ],
)
def test_a_damaged_file_is_named(release, path, damage, message):
    damage(release / path)
    rejects(release, f"'{path}' {message}")


def test_every_damaged_file_is_reported_at_once(release):
    flip(release / "tally.onnx")
    (release / "labels.json").unlink()
    rejects(release, r"has 2 faults:\n  'labels.json' is missing\n  'tally.onnx' has changed")


@needs_pipes
@pytest.mark.parametrize("path", ["manifest.json", "manifest.sha256", "tally.onnx"])
def test_a_pipe_is_refused_without_waiting_for_it(release, path):
    (release / path).unlink()
    os.mkfifo(release / path)
    rejects(release, "not a regular file")
    with pytest.raises(ArtifactError, match="not a regular file"):
        open_artifact(release / path, verify=False)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", flip, "manifest.json does not match its digest"),
        ("manifest.json", os.unlink, "has no manifest.json"),
        ("manifest.sha256", os.unlink, "the digest of the manifest, is missing"),
        ("manifest.sha256", lambda path: path.write_text("0" * 64), "does not match its digest"),
        ("manifest.sha256", lambda path: path.write_bytes(b"\xff"), "does not hold a SHA-256"),
        ("manifest.sha256", lambda path: flip(path, 70), "does not hold a SHA-256"),
    ],
)
def test_the_manifest_must_match_its_digest(release, name, damage, message):
    damage(release / name)
    rejects(release, message)


def test_a_digest_file_may_come_from_windows(release):
    digest = verify(release).digest
    (release / "manifest.sha256").write_bytes(f"\ufeff{digest.upper()} *manifest.json\r\n".encode())
    assert verify(release).digest == digest


def test_only_the_expected_digest_finds_a_thorough_change(release):
    published = verify(release).digest
    replace_file(release, "labels.json", b'["yes", "no"]')
    assert verify(release).digest != published
    rejects(release, "does not have the expected digest", published)


@pytest.mark.parametrize("digest", ["", "abc", "g" * 64, b"0" * 64])
def test_a_malformed_digest_is_never_taken_for_none(release, digest):
    with pytest.raises(UsageError, match="64 hexadecimal digits"):
        verify(release, digest=digest)


def test_the_total_must_be_the_sum(release):
    sign(release, json.dumps(manifest_of(release) | {"total_bytes": 1}).encode())
    rejects(release, "gives a total of 1 bytes")


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(
    ("path", "referrer"),
    [
        ("tally.onnx.data", "the graph 'tally.onnx'"),
        ("tally.onnx", "the part 'tally'"),
        ("states/total.bin", "the state 'total'"),
        ("labels.json", "the role 'labels'"),
    ],
)
def test_an_omission_is_found_though_the_manifest_is_consistent(release, path, referrer, is_deleted):
    edit_manifest(release, lambda one: one.update(files=[file for file in one["files"] if file["path"] != path]))
    if is_deleted:
        (release / path).unlink()
    rejects(release, f"omits '{path}', which {referrer} refers to")


def external(location, length=4):
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value=str(length))
    return tensor


def branch(tensor):
    return helper.make_graph([], "branch", [], [], [tensor])


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        (external("hidden.bin"), "omits 'hidden.bin'"),
        ([external("hidden.bin")], "omits 'hidden.bin'"),
        (branch(external("hidden.bin")), "omits 'hidden.bin'"),
        ([branch(external(".DS_Store"))], "omits '.DS_Store'"),
        (helper.make_sparse_tensor(external("hidden.bin"), external("labels.json"), [1]), "omits 'hidden.bin'"),
        (external("../hidden.bin"), "keeps weights at the path '../hidden.bin', which has a '..'"),
        (external("/hidden.bin"), "which is absolute"),
        (external("./labels.json", 999), "'labels.json' is too short"),
    ],
)
@pytest.mark.parametrize("in_function", [False, True])
def test_what_a_graph_refers_to_is_read_from_the_graph(release, attribute, message, in_function):
    model = onnx.load(release / "tally.onnx", load_external_data=False)
    (model.functions.add() if in_function else model.graph).node.append(helper.make_node("Any", [], [], a=attribute))
    replace_file(release, "tally.onnx", model.SerializeToString())
    rejects(release, message)


def test_a_listed_graph_must_be_onnx(release):
    replace_file(release, "tally.onnx", b"\xff" * 20)
    rejects(release, "'tally.onnx' is not a whole ONNX model")


@pytest.mark.parametrize(
    "path", ["README.md", ".hidden", "tokenizer/code.py", "new/deep/x", ".DS_Store/x", ".cache/x", "tokenizer/x.git/y"]
)
def test_an_unlisted_file_is_named(release, path):
    (release / path).parent.mkdir(parents=True, exist_ok=True)
    (release / path).write_text("x")
    rejects(release, f"'{path}' is unlisted")


def test_another_spelling_of_a_listed_name_is_unlisted(release):
    if (release / "LABELS.json").exists():
        pytest.skip("the file system takes the two for one")
    os.link(release / "tally.onnx", release / "LABELS.json")
    rejects(release, "'LABELS.json' is unlisted")


def test_a_link_to_a_folder_is_unlisted_and_not_followed(release):
    (release / "tokenizer" / "loop").symlink_to(release)
    rejects(release, "'tokenizer/loop' is unlisted")


@pytest.mark.parametrize(
    ("moved", "named"), [("labels.json", "labels.json"), ("states", "states/total.bin"), ("manifest.sha256",) * 2]
)
def test_a_link_may_not_escape_even_to_the_right_bytes(release, moved, named):
    (release / moved).symlink_to((release / moved).rename(release.parent / moved))
    rejects(release, f"'{named}' escapes the folder")


def test_an_escape_may_not_hide_behind_a_link_inside(release):
    (release / "._hop").symlink_to((release / "labels.json").rename(release.parent / "labels.json"))
    (release / "labels.json").symlink_to("._hop")
    rejects(release, "'labels.json' escapes the folder")


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_an_archive_round_trip_verifies(release, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "packed", archive_format, release)
    shutil.unpack_archive(archive, tmp_path / "ré lease")
    assert verify(tmp_path / "ré lease").digest == verify(release).digest


def test_litter_is_ignored(release, original):
    litter = (".DS_Store", "tokenizer/.DS_Store", "._tally.onnx", "__MACOSX/a/._b", "Thumbs.db", ".gitattributes")
    for path in (*litter, ".git/HEAD", ".cache/huggingface/download/tally.onnx.metadata"):
        (release / path).parent.mkdir(parents=True, exist_ok=True)
        (release / path).write_text("x")
    (release / "empty").mkdir()
    assert verify(release).digest == verify(original).digest


@pytest.mark.parametrize("subfolder", ["", "onnx/v1"])
def test_a_cache_snapshot_of_links_verifies_and_runs(release, tmp_path, subfolder):
    snapshot, x = cache_snapshot(release, tmp_path / "models--a--b", subfolder), np.ones((2, WIDTH), np.float32)
    assert verify(snapshot / "manifest.json").digest == verify(release).digest
    np.testing.assert_array_equal(*(Model.open(one)["tally"].run(x)["output"] for one in (snapshot, release)))
    assert (open_artifact(snapshot).user_files["tokenizer"] / "vocab.txt").read_text() == "a\nb\n"


def test_a_cache_may_keep_its_blobs_elsewhere_but_a_snapshot_may_not_bypass_them(release, tmp_path):
    snapshot = cache_snapshot(release, tmp_path / "models--a--b")
    blob = (snapshot / "labels.json").resolve()
    blob.symlink_to(blob.rename(tmp_path / "pooled"))
    assert verify(snapshot).file_count == 8
    (snapshot / "labels.json").unlink()
    (snapshot / "labels.json").symlink_to(tmp_path / "pooled")
    rejects(snapshot, "'labels.json' escapes the folder")


def test_a_tree_of_links_and_a_link_to_the_folder_verify(release, tmp_path):
    shutil.copytree(release, tmp_path / "tree", copy_function=os.symlink)
    (tmp_path / "latest").symlink_to(release)
    assert verify(tmp_path / "tree").digest == verify(tmp_path / "latest").digest


def test_loading_verifies_unless_told_not_to(release):
    flip(release / "encode.onnx.data")
    with pytest.raises(ArtifactError, match=r"'encode\.onnx\.data' has changed"):
        Model.open(release)
    assert list(open_artifact(release, verify=False).records()) == ["encode", "tally"]
    with pytest.raises(UsageError, match="verify=False"):
        open_artifact(release, verify=False, digest="0" * 64)


async def test_loading_hashes_off_the_event_loop(release, monkeypatch):
    threads, file_sha256 = set(), verification.file_sha256
    monkeypatch.setattr(
        verification, "file_sha256", lambda path: threads.add(threading.get_ident()) or file_sha256(path)
    )
    await Model.load(release)
    assert threads and threading.get_ident() not in threads


def test_an_assets_digest_is_that_of_the_file(asset):
    digest = hashlib.sha256(asset.read_bytes()).hexdigest()
    assert (
        verify(asset)
        == verify(asset, digest=digest)
        == Verification(str(asset), "asset", digest, 1, asset.stat().st_size)
    )
    rejects(asset, "does not have the expected digest", "0" * 64)


def test_a_flipped_byte_anywhere_in_an_asset_is_found(asset):
    size, opened = asset.stat().st_size, open_asset(asset)
    start = size - len(opened.data)
    edges = [start + edge for one in opened.index.segments for edge in (one.offset - 1, one.offset, one.end - 1)]
    for position in {*range(48), *range(48, size, 61), opened.index_end, *edges}:
        flip(asset, position)
        with pytest.raises(ArtifactError, match=r"m\.tmk"):
            verify(asset)
        flip(asset, position)
    with asset.open("ab") as file:
        file.write(bytes(3))
    rejects(asset, "goes on for 3 bytes")


@pytest.mark.parametrize("asked", [{}, {"verify": True}, {"digest": "0" * 64}])
def test_opening_an_asset_checks_its_weights_unless_told_not_to(asset, asked):
    flip(asset, asset.stat().st_size - len(open_asset(asset).data))
    assert open_artifact(asset, verify=False).format == "asset"
    with pytest.raises(ArtifactError, match="does not match its digest"):
        open_artifact(asset, **asked)


def test_what_has_no_digests_cannot_be_verified(release):
    rejects(release / "tally.onnx", "cannot be verified")
    rejects(release / "nothing", "No such file")


def test_verifying_needs_neither_torch_nor_onnx(release):
    script = "import sys; sys.modules.update(torch=None, onnx=None); from tracemark.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "verify", release], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
