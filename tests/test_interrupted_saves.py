"""Every kind of save, stopped at every step. What is on disk is always the earlier artifact or the new one."""

import errno
import os
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import metadata
from itertools import count, groupby
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.helpers.bundles import contents
from tests.helpers.interruptions import (
    files_limited_to,
    full_disk_at,
    killed_at,
    restore,
    snapshot,
    snapshots_during,
    was_rename,
)
from tests.helpers.parity import onnx_session
from tracemark import ArtifactError, Converter
from tracemark.backends.build import read_build
from tracemark.backends.writers.asset import write_asset
from tracemark.backends.writers.bundle import write_bundle
from tracemark.backends.writers.onnx import write_onnx
from tracemark.bundles import verify
from tracemark.checkpoints import open_checkpoint
from tracemark.debugging import read_debug_infos, report, strip
from tracemark.formats.bundle.folder_update import updated_folder
from tracemark.formats.bundle.manifest import ENGINE, ENGINES, ListedPart
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model
from tracemark.support.arrays import write_arrays

X = np.ones((2, 40), np.float32)


def file_bytes():
    return Path("out").read_bytes()


def onnx_weights():
    """As onnx reads them, which is stricter about links than ONNX Runtime."""
    model = onnx.load("out", format="protobuf")
    return [one.raw_data for one in model.graph.initializer], [one.value for one in model.metadata_props]


def folder_files():
    if not Path("out/manifest.json").exists():
        return None
    assert verify("out")
    return {path: content for path, content in contents(Path("out")).items() if not path.startswith(".")}


def with_records(view):
    def checked():
        assert read_debug_infos("out", symbols="out.symbols" if open_artifact("out").table.build_id else None)
        return view()

    return checked


@dataclass(frozen=True)
class Save:
    earlier: Callable
    new: Callable
    view: Callable = file_bytes
    """What a reader gets."""
    repeats: bool = True
    """Whether it can be done again once it has taken effect."""


def build_engines(**plans):
    with updated_folder("out", ENGINES) as writer:
        parts = []
        for name, plan in plans.items():
            part = writer.earlier_part(name)
            if not (part and part.config == {"plan": plan} and writer.keep(part)):
                path = writer.write(f"{name}.engine", ENGINE, plan.encode() * 1000)
                writer.publish(part := ListedPart(name, {ENGINE: path}, config={"plan": plan}))
            parts.append(part)
        writer.finish(ENGINES, (), parts=tuple(parts))


def from_inside(save):
    with chdir("out"):
        save(".")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder, builds, plans, checkpoints = tmp_path_factory.mktemp("sources"), [], [], []
    for name, width in (("old", 40), ("new", 48)):
        converter = Converter().add_pytorch_module(module := torch.nn.Linear(40, width), (torch.ones(2, 40),))
        converter.convert().save_onnx(folder / name, external_data=True)
        builds.append(read_build(open_artifact(folder / name)))
        plans.append(converter.convert(precision="fp16" if name == "old" else "bf16").precision_plan)
        torch.save(module.state_dict(), folder / f"{name}.pt")
        checkpoints.append(open_checkpoint(folder / f"{name}.pt"))
    old, new = builds
    planned = replace(old, table=replace(old.table, precision_plan="{}"))
    inline, paired = (partial(write_onnx, name="main", path="out", external_data=flag) for flag in (False, True))
    bundle = partial(write_bundle, new, files={}, size_limit=None)
    stripping = partial(Save, new=partial(strip, "out"), repeats=False)

    def twice(save, old, new, view=file_bytes):
        return Save(partial(save, old), partial(save, new), view)

    return {
        "asset": twice(partial(write_asset, path="out"), old, new),
        "onnx": twice(inline, old, new),
        "onnx pair": twice(paired, old, new, onnx_weights),
        "onnx pair over one file": Save(partial(inline, old), partial(paired, new), onnx_weights),
        "bundle": Save(lambda: None, partial(bundle, "out"), folder_files, repeats=False),
        "bundle in place": Save(partial(os.mkdir, "out"), partial(from_inside, bundle), folder_files, repeats=False),
        "first engines": Save(lambda: None, partial(build_engines, a="1", b="2"), folder_files),
        "engines": Save(
            partial(build_engines, a="1", b="2", c="3"), partial(build_engines, a="1", b="4", d="5"), folder_files
        ),
        "strip asset": stripping(partial(write_asset, old, "out"), view=with_records(file_bytes)),
        "strip onnx pair": stripping(partial(paired, old), view=with_records(onnx_weights)),
        "strip bundle": stripping(partial(write_bundle, planned, "out", {}, None), view=folder_files),
        "plan": twice(lambda plan: plan.save("out"), *plans),
        "report": twice(partial(report, output="out"), folder / "old", folder / "new"),
        "arrays": twice(partial(write_arrays, "out"), {"x": X}, {"x": X, "y": X}),
        "checkpoint": twice(lambda weights: weights.save_safetensors("out"), *checkpoints),
    }


class Trial:
    def __init__(self, save):
        self.save = save
        save.earlier()
        self.old, self.old_files = save.view(), snapshot()
        save.new()
        self.new, self.new_files = save.view(), snapshot()
        assert self.old != self.new and not [path for path in self.new_files if "/." in f"/{path}"]
        self.reset()

    def reset(self):
        restore(self.old_files)

    def assert_recovers(self):
        """The artifact is whole, and the next save leaves just what it would have."""
        found = self.save.view()
        assert found in (self.old, self.new)
        if found == self.old or self.save.repeats:
            self.save.new()
            assert snapshot() == self.new_files
        return found


KINDS = (
    *("asset", "onnx", "onnx pair", "onnx pair over one file", "bundle", "bundle in place", "first engines", "engines"),
    *("strip asset", "strip onnx pair", "strip bundle", "plan", "report", "arrays", "checkpoint"),
)


@pytest.fixture(params=KINDS)
def trial(request, saves, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # These two would be most of the time that hundreds of tiny saves take.
    monkeypatch.setattr(metadata, "version", cache(metadata.version))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Trial(saves[request.param])


def test_a_kill_at_any_step(trial, request):
    """A real one at each step of the two that the rest are built on, and half-way through the others."""
    left, found = snapshots_during(trial.save.new), []
    for files, _ in groupby(left):
        restore(files)
        found.append(trial.assert_recovers() == trial.new)
    assert found == sorted(found) and not found[0] and found[-1]
    for step in range(len(left)) if request.node.callspec.id in ("asset", "onnx pair") else [len(left) // 2]:
        trial.reset()
        assert killed_at(step, trial.save.new) and len(snapshot()) == len(left[step])
        trial.assert_recovers()


def test_what_comes_into_view_is_on_the_disk_first_and_its_name_afterwards(trial, monkeypatch):
    synced, unsynced_folders, replace = set(), set(), os.replace

    def record(descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        unsynced_folders.discard(os.fstat(descriptor).st_ino)

    def checked_replace(source, target):
        assert not unsynced_folders
        content = [one for one in (Path(source), *Path(source).rglob("*")) if not one.is_symlink()]
        assert os.path.islink(source) or {one.stat().st_ino for one in content} <= synced
        replace(source, target)
        unsynced_folders.add(Path(target).parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", record)
    monkeypatch.setattr(os, "replace", checked_replace)
    monkeypatch.setattr(os, "rename", checked_replace)
    trial.save.new()
    assert synced and not unsynced_folders and snapshot() == trial.new_files


def test_a_disk_that_fails_to_sync_fails_the_save(trial, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ArtifactError, match="Input/output error"):
        trial.save.new()
    assert trial.save.view() == trial.old


def unless_kept_for_the_next_run(files):
    return {path: one for path, one in files.items() if ".unfinished" not in path}


def test_a_full_disk_at_any_step(trial, request):
    is_resumable, failures = "engines" in request.node.name, 0
    for step in count():
        trial.reset()
        with full_disk_at(step) as reached:
            try:
                trial.save.new()
                error = None
            except ArtifactError as raised:
                error, failures = raised, failures + 1
        if not reached:
            break
        if error is None:
            assert snapshot() == trial.new_files
            continue
        assert "cannot write" in str(error) and "No space left" in str(error)
        if (left := snapshot()) != trial.old_files:
            # A rename over a name takes no space, so the commit's own can fail only for some other cause.
            assert (was_rename(reached) or is_resumable) and not [path for path in left if ".partial" in path]
            trial.assert_recovers()
    assert failures > 4


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_limit_on_the_size_of_files(trial, share):
    largest = max(len(one) for one in trial.new_files.values() if isinstance(one, bytes))
    with pytest.raises(ArtifactError, match="File too large"), files_limited_to(int((largest - 1) * share)):
        trial.save.new()
    assert trial.save.view() == trial.old
    if trial.old is not None:
        assert unless_kept_for_the_next_run(snapshot()) == trial.old_files
    trial.assert_recovers()


@pytest.mark.parametrize("trial", ["onnx pair"], indirect=True)
def test_kills_in_a_row_pile_nothing_up_and_every_runtime_loads_what_they_leave(trial):
    def outputs():
        (output,) = onnx_session("out").run(None, {"input": X})
        np.testing.assert_allclose(Model.open("out").run(X)["output"], output, atol=1e-6)
        return output.tobytes()

    wanted, interims = {outputs()}, 0
    trial.save.new()
    wanted.add(outputs())
    for step in range(12, 21):
        killed_at(step, (trial.save.earlier, trial.save.new)[step % 2])
        assert outputs() in wanted and len(list(Path().glob(".*"))) <= 1
        interims += Path("out.data.interim").exists()
    trial.save.new()
    assert interims and snapshot() == trial.new_files


@pytest.mark.parametrize("trial", ["strip bundle"], indirect=True)
def test_stripping_again_clears_what_a_kill_left_in_a_bundle(trial):
    linked = [files for files in snapshots_during(trial.save.new) if isinstance(files["out/main.onnx"], Path)]
    restore(linked[-1])
    with pytest.raises(ArtifactError, match="stripped already"):
        strip("out")
    assert snapshot() == trial.new_files and verify("out")
