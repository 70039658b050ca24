"""A model whose file is damaged before it is loaded, or written to afterwards."""

import errno
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.helpers.interruptions import in_child
from tracemark import ArtifactError, Converter
from tracemark.backends.build import read_build
from tracemark.backends.writers.asset import write_asset
from tracemark.formats.onnx import file as onnx_file
from tracemark.formats.opening import open_artifact
from tracemark.runtime import Model
from tracemark.runtime.onnxruntime import executor
from tracemark.support import mapped_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs leases")

IDS = np.array([[3, 100, 255]])
WEIGHTS = {"m.tmk": "m.tmk", "bundle": "bundle/main.onnx.data", "pair.onnx": "pair.onnx.data", "m.onnx": "m.onnx"}
"""The file that holds each artifact's weights."""
EVERY_KIND = pytest.mark.parametrize("name", WEIGHTS)
IN_PLACE = pytest.mark.parametrize("name", ["m.tmk", "bundle", "pair.onnx"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two models of one shape, in the folders `old` and `new`, and the old one's answer."""
    folder = tmp_path_factory.mktemp("saved")
    for version in ("new", "old"):
        module = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 64))
        program = Converter().add_pytorch_module(module, (torch.from_numpy(IDS),)).convert()
        program.save_asset(folder / version / "m.tmk")
        program.save_bundle(folder / version / "bundle")
        program.save_onnx(folder / version / "pair.onnx", external_data=True)
        program.save_onnx(folder / version / "m.onnx")
    return folder, module(torch.from_numpy(IDS)).detach().numpy()


@pytest.fixture
def answers_as_before(saved, tmp_path, monkeypatch):
    """Works in a copy of the old folder, with every file taken for a large one."""
    monkeypatch.chdir(shutil.copytree(saved[0] / "old", tmp_path / "old"))
    shutil.copytree(saved[0] / "new", tmp_path / "new")
    monkeypatch.setattr(mapped_files, "LARGEST_COPIED", 0)
    return lambda model: np.allclose(model.run(IDS)["output"], saved[1], atol=1e-5)


def copy_over(file):
    shutil.copyfile(Path("../new", file), file)


def truncate(file):
    os.truncate(file, 0)


def flip(file):
    with open(file, "r+b") as opened:
        byte = opened.read()[middle := opened.tell() // 2]
        opened.seek(middle)
        opened.write(bytes([byte ^ 1]))


def without_leases(monkeypatch):
    def refuse(leases):
        raise PermissionError(errno.EACCES, "the file is another user's")

    monkeypatch.setattr(mapped_files.Leases, "begin", refuse)


@EVERY_KIND
@pytest.mark.filterwarnings("ignore:.*despite low_memory")
@pytest.mark.parametrize("low_memory", [False, True])
async def test_damaged_weights_are_refused(answers_as_before, name, low_memory):
    flip(WEIGHTS[name])
    with pytest.raises(ArtifactError, match=r"does not match its (digest|checksum)|has changed"):
        Model.open(name, low_memory=low_memory)
    with pytest.raises(ArtifactError, match=r"does not match its (digest|checksum)|has changed"):
        await Model.load(name, low_memory=low_memory)
    assert Model.open(name, verify=False).entrypoint_names == ("main",)


@EVERY_KIND
def test_weights_are_verified_while_the_engine_starts(answers_as_before, name, monkeypatch):
    started, check, session = threading.Event(), mapped_files.Digest.check, executor.ort.InferenceSession

    def late_check(digest, file):
        assert threading.current_thread() is threading.main_thread() or started.wait(10)
        check(digest, file)

    monkeypatch.setattr(mapped_files.Digest, "check", late_check)
    monkeypatch.setattr(executor.ort, "InferenceSession", lambda *a, **k: started.set() or session(*a, **k))
    flip(WEIGHTS[name])
    with pytest.raises(ArtifactError, match=r"does not match its (digest|checksum)|has changed"):
        Model.open(name)
    assert started.is_set()


@IN_PLACE
@pytest.mark.parametrize("change", [copy_over, truncate, flip])
@pytest.mark.parametrize("low_memory", [False, True])
async def test_weights_that_are_read_in_place_are_refused_once_written_to(answers_as_before, name, change, low_memory):
    model = Model.open(name, low_memory=low_memory)
    assert answers_as_before(model)
    change(WEIGHTS[name])
    for call in (model.run, model.new_session().run, model.together("main").run):
        with pytest.raises(ArtifactError, match="was written to after it was opened"):
            call(IDS)
    with pytest.raises(ArtifactError, match="was written to after it was opened"):
        await model.run_async(IDS)


@EVERY_KIND
@pytest.mark.parametrize("change", [copy_over, truncate])
@pytest.mark.parametrize("cause", ["small", "no leases"])
def test_weights_that_were_copied_answer_as_before(answers_as_before, name, change, cause, monkeypatch):
    if cause == "small":
        monkeypatch.setattr(mapped_files, "LARGEST_COPIED", 1 << 20)
    else:
        without_leases(monkeypatch)
    model = Model.open(name)
    change(WEIGHTS[name])
    assert answers_as_before(model.new_session())


def test_an_onnx_file_that_another_tool_rewrites_loads_and_keeps_its_checksums(answers_as_before):
    onnx.checker.check_model(model := onnx.load("m.onnx"))
    onnx.save(model, "moved.onnx", save_as_external_data=True, location="moved.data")
    assert answers_as_before(Model.open("moved.onnx"))
    flip("moved.data")
    with pytest.raises(ArtifactError, match="does not match its checksum"):
        Model.open("moved.onnx")
    for tensor in (model := onnx.load("pair.onnx")).graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 0, tensor.name))
    onnx.save(model, "edited.onnx")
    assert not Model.open("edited.onnx").run(IDS)["output"].any()


def test_low_memory_without_leases_still_notices_a_change(answers_as_before, monkeypatch):
    without_leases(monkeypatch)
    model = Model.open("m.tmk", low_memory=True)
    truncate("m.tmk")
    with pytest.raises(ArtifactError, match="was written to"):
        model.run(IDS)


@IN_PLACE
def test_the_content_decides_and_not_the_times(answers_as_before, name):
    model, file = Model.open(name), WEIGHTS[name]
    os.utime(file, ns=(1, 1))
    assert answers_as_before(model)
    flip(file)
    os.utime(file, ns=(1, 1))
    with pytest.raises(ArtifactError, match="was written to"):
        model.run(IDS)
    flip(file)
    assert answers_as_before(model)


@EVERY_KIND
def test_a_file_can_be_moved_linked_replaced_and_deleted(answers_as_before, name):
    model, file = Model.open(name), WEIGHTS[name]
    for step in (
        lambda: os.chmod(file, 0o400),
        lambda: os.link(file, "link"),
        lambda: os.replace(Path("../new", file), file),
        lambda: os.rename("link", "moved"),
        lambda: os.unlink("moved"),
    ):
        step()
        assert answers_as_before(model)


def test_a_writer_waits_for_the_call_that_is_under_way(answers_as_before, monkeypatch):
    def truncated_in_a_call():
        model, writer, run = (
            Model.open("m.tmk"),
            threading.Thread(target=truncate, args=["m.tmk"]),
            executor.Executor._run,
        )

        def interrupted(*arguments):
            writer.start()
            writer.join(0.1)
            return run(*arguments)

        monkeypatch.setattr(executor.Executor, "_run", interrupted)
        assert answers_as_before(model)
        writer.join()
        with pytest.raises(ArtifactError, match="was written to"):
            model.run(IDS)

    assert in_child(truncated_in_a_call) == 0


def test_a_forked_child_does_not_end_its_parents_lease(answers_as_before):
    files = mapped_files.mapped_files(open_artifact("m.tmk").parts["main"].graph().data.values())
    (told, tell), before = os.pipe(), len(os.listdir("/proc/self/fd"))
    if not (child := os.fork()):
        os.read(told, 1)
        with mapped_files.unchanged(files):
            pass
        os._exit(0)
    with mapped_files.unchanged(files):
        os.write(tell, b"!")
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(BlockingIOError):
            os.open("m.tmk", os.O_WRONLY | os.O_NONBLOCK)
    assert len(os.listdir("/proc/self/fd")) <= before
    os.close(told), os.close(tell)


def test_a_file_that_is_open_for_writing(answers_as_before):
    earlier = Model.open("m.tmk")
    with open("m.tmk", "r+b"):
        assert answers_as_before(Model.open("m.tmk"))
        with pytest.raises(ArtifactError, match="has it open for writing"):
            earlier.run(IDS)
    assert answers_as_before(earlier)


@pytest.mark.parametrize("name", ["pair.onnx", "bundle"])
def test_files_of_two_saves_are_never_loaded_together(answers_as_before, name, monkeypatch):
    beside = onnx_file._beside

    def after_a_save(*arguments):
        for new in Path("../new").rglob("*.*"):
            new.replace(new.relative_to("../new"))
        return beside(*arguments)

    monkeypatch.setattr(onnx_file, "_beside", after_a_save)
    with pytest.raises(ArtifactError, match="was replaced while it was being read"):
        Model.open(name, verify=False)


def test_weights_that_change_under_a_save_are_not_saved(answers_as_before):
    build = read_build(open_artifact("m.tmk"))
    copy_over("m.tmk")
    with pytest.raises(ArtifactError, match="was written to"):
        write_asset(build, "copy.tmk")
    assert not os.path.exists("copy.tmk")
