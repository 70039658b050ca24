"""The wheel, built from the sdist with the tools that are already installed."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.installs.declarations import DEPENDENCIES, LOWER_BOUNDS, OLDEST_RUN, ROOT

CONVERT_AND_REPORT = """
import torch, tracemark
from tracemark.debugging import report
from tracemark.runtime import Model

tracemark.Converter().add_pytorch_module(torch.nn.ReLU(), (torch.ones(2),)).convert().save_asset("m.tmk")
report("m.tmk", "report.html")
print(*Model.open("m.tmk").run([-1.0, 2.0]).values(), tracemark.__file__)
"""


def build(kind, folder):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    return next((folder / "dist").iterdir())


def requirements(metadata):
    return {one for one in map(Requirement, PathDistribution(metadata).requires) if not one.marker}


def package_files(root):
    files = (root / "tracemark").rglob("*")
    return {path.relative_to(root) for path in files if path.is_file() and "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # A copy, since setuptools would reuse what an earlier build left in the checkout.
    shutil.copytree(ROOT / "tracemark", folder / "source" / "tracemark", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    shutil.unpack_archive(build("sdist", folder / "source"), folder / "sdist")
    with zipfile.ZipFile(build("wheel", next((folder / "sdist").iterdir()))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_it_holds_every_file_of_the_package(unpacked):
    assert package_files(unpacked) == package_files(ROOT) - {Path("tracemark/ruff.toml")}


def test_it_holds_the_licence_and_the_command(unpacked):
    (metadata,) = set(unpacked.iterdir()) - {unpacked / "tracemark"}
    assert (metadata / "licenses" / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    assert PathDistribution(metadata).entry_points["tracemark"].load().__module__ == "tracemark.cli"


def test_it_requires_every_dependency(unpacked):
    assert requirements(*unpacked.glob("*.dist-info")) == set(map(Requirement, DEPENDENCIES.values()))


def test_a_variable_swaps_the_package_of_onnx_runtime_and_no_other(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(*(unpacked.parent / "sdist").iterdir())
    script = "import sys; from setuptools import build_meta; build_meta.prepare_metadata_for_build_wheel(sys.argv[1])"
    monkeypatch.setenv("TRACEMARK_ONNXRUNTIME", "onnxruntime-gpu")
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    wanted = DEPENDENCIES | {"onnxruntime": f"onnxruntime-gpu>={LOWER_BOUNDS['onnxruntime']}"}
    assert requirements(*tmp_path.glob("*.dist-info")) == set(map(Requirement, wanted.values()))

    monkeypatch.setenv("TRACEMARK_ONNXRUNTIME", "gpu")
    refused = subprocess.run([sys.executable, "setup.py"], capture_output=True, text=True)
    assert refused.stderr == "TRACEMARK_ONNXRUNTIME must name a package such as onnxruntime-gpu, not 'gpu'\n"


def test_a_model_converts_and_runs_with_it(unpacked, tmp_path):
    variables = os.environ | {"PYTHONPATH": str(unpacked)}
    printed = subprocess.check_output(
        [sys.executable, "-c", CONVERT_AND_REPORT], cwd=tmp_path, env=variables, text=True
    )
    assert printed == f"[0. 2.] {unpacked / 'tracemark' / '__init__.py'}\n"
    assert "Relu" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_lower_bounds_are_the_oldest_versions_that_were_run():
    assert LOWER_BOUNDS.keys() == OLDEST_RUN.keys()
    for name, bound in LOWER_BOUNDS.items():
        release = Version(bound).release
        assert Version(OLDEST_RUN[name]).release[: len(release)] == release, name
