"""Saves and loads under the rules that Microsoft and CPython document for Windows, as far as Linux can act them out."""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tracemark import Converter
from tracemark.debugging import strip
from tracemark.runtime import Model
from tracemark.support import mapped_files
from tracemark.support.files import replacing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds the open files in /proc")

X = np.ones((2, 40), np.float32)
O_BINARY = os.O_NOCTTY
"""A flag that Linux ignores for a file."""
SAVES = {
    "asset": lambda program: program.save_asset("m"),
    "onnx": lambda program: program.save_onnx("m"),
    "pair": lambda program: program.save_onnx("m", external_data=True),
    "bundle": lambda program: program.save_bundle("m"),
}
FILES = ["asset", "onnx", "pair"]


def held_files():
    """The paths that this process has open or mapped."""
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            paths.add(os.readlink(link))
    return {Path(one) for one in paths if os.path.isfile(one)}


def refusing_held_files(function):
    """No file that is open can be renamed, replaced or deleted, and no folder that holds one."""

    def call(*paths, dir_fd=None):
        for path in paths:
            whole = Path(f"/proc/self/fd/{dir_fd}" if dir_fd else "", path).resolve()
            if any(one.is_relative_to(whole) for one in held_files()):
                raise PermissionError(errno.EACCES, f"{path} is in use")
        return function(*paths, **({"dir_fd": dir_fd} if dir_fd else {}))

    return call


@pytest.fixture
def windows(tmp_path, monkeypatch):
    """Takes every file for a large one, and gives the folders that were made for their owner alone."""
    real_open, real_mkdir, private = os.open, os.mkdir, []

    def open_in_text_mode(path, flags, *args, **kwargs):
        if flags & os.O_RDWR and not flags & O_BINARY and Path(path).read_bytes().endswith(b"\x1a"):
            os.truncate(path, os.path.getsize(path) - 1)
        if flags & os.O_RDWR and os.path.isdir(path):
            raise PermissionError(errno.EACCES, "a folder cannot be opened")
        return real_open(path, flags, *args, **kwargs)

    def mkdir(path, mode=0o777):
        real_mkdir(path, mode)
        if mode == 0o700:
            private.append(Path(path).resolve())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mapped_files, "LARGEST_COPIED", 0)
    for name, module in list(sys.modules.items()):
        if name.startswith("tracemark.") and vars(module).get("sys") is sys:
            monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, refusing_held_files(getattr(os, name)))
    monkeypatch.setattr(os, "O_BINARY", O_BINARY, raising=False)
    monkeypatch.setattr(os, "open", open_in_text_mode)
    monkeypatch.setattr(os, "mkdir", mkdir)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    return private


@pytest.fixture(scope="module")
def models():
    modules = [torch.nn.Linear(40, 40).requires_grad_(False) for _ in range(2)]
    programs = [Converter().add_pytorch_module(one, (torch.ones(2, 40),)).convert() for one in modules]
    return [(program, module(torch.from_numpy(X)).numpy()) for program, module in zip(programs, modules, strict=True)]


def assert_gives(model, wanted):
    np.testing.assert_allclose(model.run(X)["output"], wanted, atol=1e-5)


@pytest.mark.parametrize("kind", FILES)
def test_a_save_replaces_a_model_that_is_loaded(models, windows, kind):
    (first, before), (second, after) = models
    SAVES[kind](first)
    with Model.open("m") as earlier:
        SAVES[kind](second)
        assert_gives(earlier, before)
    assert_gives(Model.open("m"), after)
    assert set(os.listdir()) <= {"m", "m.data"}


@pytest.mark.parametrize("kind", SAVES)
def test_a_loaded_model_holds_no_file(models, windows, tmp_path, kind):
    program, wanted = models[0]
    SAVES[kind](program)
    with Model.open("m") as model:
        assert_gives(model, wanted)
        assert [one for one in held_files() if one.is_relative_to(tmp_path)] == []


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_stripped_in_place(models, windows, kind):
    program, wanted = models[0]
    SAVES[kind](program)
    strip("m")
    assert_gives(Model.open("m"), wanted)


@pytest.mark.parametrize("kind", SAVES)
def test_an_artifact_inherits_the_rights_of_the_folder_that_it_is_saved_in(models, windows, tmp_path, kind):
    SAVES[kind](models[0][0])
    assert [one for one in windows if one.is_relative_to(tmp_path)] == []


def test_a_file_that_ends_in_control_z_is_saved_whole(windows):
    with replacing("m") as file:
        file.write(b"weights\x1a")
    assert Path("m").read_bytes() == b"weights\x1a"
