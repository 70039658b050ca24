"""What a save does with the paths that people give it."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.helpers.bundles import cache_snapshot
from tests.helpers.interruptions import killed_at, snapshot, unprivileged
from tests.helpers.parity import onnx_session
from tracemark import ArtifactError, Converter, UsageError
from tracemark.debugging import strip
from tracemark.runtime import Model
from tracemark.support.files import replacing

X = np.ones((2, 40), np.float32)
SAVES = {
    "asset": lambda program, path: program.save_asset(path),
    "onnx": lambda program, path: program.save_onnx(path),
    "pair": lambda program, path: program.save_onnx(path, external_data=True),
    "bundle": lambda program, path: program.save_bundle(path),
}
FILES = ["asset", "onnx", "pair"]


@pytest.fixture(scope="module")
def models():
    """Two of one shape, so that either's graph would run on the other's weights."""
    modules = [torch.nn.Linear(40, 40).requires_grad_(False) for _ in range(2)]
    programs = [Converter().add_pytorch_module(one, (torch.ones(2, 40),)).convert() for one in modules]
    return [(program, module(torch.from_numpy(X)).numpy()) for program, module in zip(programs, modules, strict=True)]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_gives(path, wanted):
    np.testing.assert_allclose(Model.open(path).run(X)["output"], wanted, atol=1e-5)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("kind", SAVES)
@pytest.mark.parametrize("name", ["my modèles/日本 語 [v2] %s.x", "é" * 117])
def test_any_name(models, kind, name):
    for program, wanted in models[: 2 if kind in FILES else 1]:
        SAVES[kind](program, name)
        assert_gives(name, wanted)
    if kind == "pair":
        np.testing.assert_allclose(onnx_session(name).run(None, {"input": X})[0], wanted, atol=1e-5)


def test_a_name_that_is_not_utf8_is_refused_only_where_onnx_must_hold_it(models):
    (program, wanted), name = models[0], os.fsdecode(b"mod\xe8le")
    for kind in ("asset", "onnx", "bundle"):
        SAVES[kind](program, name + kind)
        assert_gives(name + kind, wanted)
    with pytest.raises(UsageError, match=r"cannot name .* as its data file"):
        SAVES["pair"](program, name)


@pytest.mark.parametrize("kind", FILES)
def test_a_loaded_model_is_not_disturbed(models, kind):
    (old, was), (new, now) = models
    SAVES[kind](old, "m")
    with Model.open("m") as loaded, open("m.data" if kind == "pair" else "m", "rb") as held:
        before = held.read()
        SAVES[kind](new, "m")
        np.testing.assert_allclose(loaded.run(X)["output"], was, atol=1e-5)
        assert os.pread(held.fileno(), len(before) + 1, 0) == before
    assert_gives("m", now)


def test_a_pair_is_the_same_over_an_earlier_one_and_has_no_links(models):
    for program, _ in models:
        SAVES["pair"](program, "a/m.onnx")
    SAVES["pair"](program, "b/m.onnx")
    files = snapshot()
    assert [files["a/m.onnx"], files["a/m.onnx.data"]] == [files["b/m.onnx"], files["b/m.onnx.data"]]
    assert len(files) == 6
    onnx.checker.check_model("a/m.onnx")


@pytest.mark.parametrize("kind", ["asset", "onnx"])
def test_one_file_is_saved_through_a_link(models, kind):
    os.symlink("store/v1", "latest")
    for program, wanted in models:
        SAVES[kind](program, "latest")
        assert_gives("store/v1", wanted)
    assert os.readlink("latest") == "store/v1"


@pytest.mark.parametrize("kind", SAVES)
def test_loading_from_a_cache_of_links(models, tmp_path, kind):
    program, wanted = models[0]
    SAVES[kind](program, "saved/m")
    assert_gives(cache_snapshot(tmp_path / "saved", tmp_path / "cache") / "m", wanted)


@pytest.mark.parametrize("kind", ["pair", "bundle"])
def test_several_files_replace_their_links_and_spare_the_store(models, tmp_path, kind):
    (old, was), (new, now) = models
    SAVES[kind](old, "saved/m")
    path = cache_snapshot(tmp_path / "saved", tmp_path / "cache") / "m"
    blobs = {name: one for name, one in snapshot().items() if "blobs" in name}
    SAVES[kind](new, path) if kind == "pair" else strip(path)
    assert_gives(path, now if kind == "pair" else was)
    assert blobs.items() <= snapshot().items() and not any(one.is_symlink() for one in path.parent.rglob("*"))


@pytest.mark.parametrize("kind", FILES)
def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_access(models, kind):
    before = os.umask(0o027)
    try:
        SAVES[kind](models[0][0], "m")
    finally:
        os.umask(before)
    owner = 1234 if os.geteuid() == 0 else os.geteuid()
    for name in os.listdir():
        assert mode_of(name) == 0o640
        os.chmod(name, 0o604)
        os.chown(name, owner, -1)
    SAVES[kind](models[1][0], "m")
    assert {(mode_of(name), os.stat(name).st_uid) for name in os.listdir()} == {(0o604, owner)}


def test_weights_that_move_out_of_a_private_file_stay_private(models):
    SAVES["onnx"](models[0][0], "m")
    os.chmod("m", 0o600)
    SAVES["pair"](models[0][0], "m")
    assert mode_of("m.data") == 0o600


def test_a_bundle_that_is_stripped_in_place_keeps_its_modes_and_its_place(models, monkeypatch):
    SAVES["bundle"](models[0][0], "m")
    monkeypatch.chdir("m")
    os.chmod("main.onnx", 0o600)
    strip(".")
    assert_gives(".", models[0][1])
    assert mode_of("main.onnx") == 0o600


def test_read_only_places_can_be_loaded_from_and_not_saved_to(models):
    def work():
        for kind, save in SAVES.items():
            assert_gives(f"fixed/{kind}", wanted)
            for attempt in (partial(save, program, f"fixed/{kind}"), partial(save, program, "fixed/new/m")):
                with pytest.raises(ArtifactError, match=r"cannot write fixed/.*: (Permission denied|it is read-only)"):
                    attempt()
            with pytest.raises(ArtifactError, match="cannot write fixed/"):
                strip(f"fixed/{kind}")
            assert_gives(strip(f"fixed/{kind}", f"copies/{kind}").path, wanted)
        with pytest.raises(ArtifactError, match="cannot write protected: it is read-only"):
            program.save_asset("protected")

    program, wanted = models[0]
    for kind, save in SAVES.items():
        save(program, f"fixed/{kind}")
    Path("protected").touch(0o444)
    paths = [Path("fixed"), *Path("fixed").rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        unprivileged(work)
    finally:
        for path in paths:
            path.chmod(0o755)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("pipe", "not a regular file"),
        ("folder", "names a folder"),
        ("new/", "names a folder"),
        ("", "names a folder"),
        ("file/m", "Not a directory"),
        ("loop", "symbolic links"),
        ("x" * 300, "too long"),
    ],
)
def test_what_is_no_place_for_a_file(models, kind, path, message):
    os.mkfifo("pipe")
    os.mkdir("folder")
    os.symlink("loop", "loop")
    Path("file").touch()
    with pytest.raises(ArtifactError, match=f"cannot write .*{message}"):
        SAVES[kind](models[0][0], path)
    assert sorted(os.listdir()) == ["file", "folder", "loop", "pipe"] and Path("pipe").is_fifo()


def test_a_failure_takes_the_new_folders_with_it():
    with pytest.raises(KeyboardInterrupt), replacing("a/b/m"):
        raise KeyboardInterrupt
    assert not os.listdir()


def test_only_a_dead_save_is_cleared_away(models):
    with replacing("m") as living:
        assert killed_at(3, partial(models[0][0].save_asset, "m")) and len(os.listdir()) == 2
        models[0][0].save_asset("m")
        assert len(os.listdir()) == 2
        living.write(b"last")
    assert snapshot() == {"m": b"last"}


def test_saves_at_once_never_mix_a_pair(models):
    def save(number):
        barrier.wait()
        models[number][0].save_onnx("m", external_data=True, debug=("none", "locations")[number])

    barrier, wanted = threading.Barrier(1), []
    for number in (0, 1):
        save(number)
        wanted.append(snapshot())
    barrier = threading.Barrier(2)
    for _ in range(10):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(save, (0, 1)))
        assert snapshot() in wanted
