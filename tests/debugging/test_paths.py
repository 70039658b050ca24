import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.bundles import contents
from tests.helpers.sources import LAYERED, convert_source
from tracemark import UsageError
from tracemark.debugging import explain, inspect, profile


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    program = convert_source(folder / "src", LAYERED)[1]
    program.save_asset(folder / "m.tmk")
    program.save_asset(folder / "embedded.tmk", debug="source")
    program.save_onnx(folder / "m.onnx", external_data=True)
    program.save_bundle(folder / "bundle")
    np.savez(folder / "x.npz", np.ones((2, 4), np.float32))
    return folder


@pytest.fixture(autouse=True)
def copies(saved, tmp_path, monkeypatch):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["run", "profile"])
@pytest.mark.parametrize(
    ("artifact", "output"),
    [("m.tmk", "m.tmk"), ("m.tmk", "x.npz"), ("m.onnx", "m.onnx.data"), ("bundle", "bundle/manifest.json")],
)
def test_no_output_replaces_what_is_being_read(tracemark, tmp_path, command, artifact, output):
    before = contents(tmp_path)
    status, printed = tracemark(command, artifact, "--inputs", "x.npz", "-o", output)
    assert status == 1 and "would overwrite" in printed
    assert contents(tmp_path) == before


def test_a_file_in_an_artifacts_place_is_sent_to_its_own(tracemark):
    tracemark("strip", "m.tmk")
    assert "given as --inputs" in tracemark("inspect", "x.npz")[1]
    assert "given as --symbols" in tracemark("explain", "m.tmk.symbols", "head")[1]


def test_one_source_root_needs_no_list_and_must_exist():
    assert "a = x.sin()" in str(inspect("m.tmk", annotate="net.py", source_roots="src"))
    with pytest.raises(UsageError, match="the source root absent is not a folder"):
        inspect("m.tmk", source_roots=["absent"])


@pytest.mark.parametrize("artifact", ["m.tmk", "embedded.tmk"])
def test_a_changed_file_is_flagged_wherever_its_lines_are_given(artifact):
    Path("src/net.py").write_text(f"# Everything moves down.\n{LAYERED}")
    results = (
        inspect(artifact, source_roots="src"),
        inspect(artifact, annotate="net.py", source_roots="src"),
        explain(artifact, "output", source_roots="src"),
        profile(artifact, "x.npz", runs=1, source_roots="src"),
    )
    assert all("has changed since the conversion" in str(result) for result in results)
