"""Two packages of ONNX Runtime in one environment. `python -m tests.installs` runs the repair for real."""

import shlex
import sys
import warnings

import pytest

from tracemark import TracemarkWarning
from tracemark.support.distributions import warn_of_clashing_onnxruntimes

PIP = f"{shlex.quote(sys.executable)} -m pip"


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """Gives the warnings for folders of packages, which come in the order of the import path."""

    def given(*folders):
        for number, packages in enumerate(folders):
            for package in packages:
                module = "onnxruntime_genai" if "genai" in package else "onnxruntime"
                (metadata := tmp_path / str(number) / f"{package}.dist-info").mkdir(parents=True)
                (metadata / "RECORD").write_text(f"{module}/LICENSE,,\r\n{module}/__init__.py,sha256=0,1\r\n")
        with monkeypatch.context() as patches, warnings.catch_warnings(record=True) as caught:
            patches.setattr(sys, "path", [str(tmp_path / name) for name in ("0", "1", "0", "absent.zip")])
            warnings.simplefilter("always", TracemarkWarning)
            warn_of_clashing_onnxruntimes()
        return [str(one.message) for one in caught]

    return given


@pytest.mark.parametrize(
    "folders",
    [
        [[]],
        [["onnxruntime_gpu-1.24.1"]],
        [["onnxruntime-1.32.0", "onnxruntime_genai-0.18.0"]],
        [["onnxruntime-1.32.0"], ["onnxruntime-1.24.1"]],
    ],
)
def test_one_package_is_no_clash(advice, folders):
    assert advice(*folders) == []


@pytest.mark.parametrize("kind", ["gpu", "directml"])
def test_an_overwritten_package_is_installed_again_at_its_own_version(advice, kind):
    (message,) = advice(["onnxruntime-1.32.0", f"onnxruntime_{kind}-1.24.1"])
    assert message.startswith(f"onnxruntime and onnxruntime-{kind} are installed together")
    reinstall = f"{PIP} install --force-reinstall --no-deps onnxruntime-{kind}==1.24.1"
    assert message.endswith(f"run: {PIP} uninstall --yes onnxruntime && {reinstall}")


def test_a_package_that_is_only_hidden_is_left_alone(advice):
    (message,) = advice(["onnxruntime-1.32.0"], ["onnxruntime_gpu-1.24.1"])
    assert message.endswith(f"run: {PIP} uninstall --yes onnxruntime")
