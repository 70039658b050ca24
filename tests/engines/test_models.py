"""Small models in every engine that the development environment has. `make engines` runs large ones, in more."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.deployed_models import SMALL_MODELS, classifier
from tests.helpers.onnx_engines import ENGINES
from tests.helpers.parity import arrays, assert_same
from tracemark import Converter
from tracemark.precision import Policy


def assert_right_everywhere(workload, path, precision=None, **tolerance):
    Converter().add_exported_program(workload.export()).convert(precision=precision).save_onnx(path)
    inputs = workload.inputs(*workload.others[-1])
    with torch.no_grad():
        want = arrays(workload.module(*inputs))
    for name, engine in ENGINES.items():
        assert_same(engine.run(path, arrays(inputs)), want, **tolerance, where=name)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_small_model(name, tmp_path):
    assert_right_everywhere(SMALL_MODELS[name](), tmp_path / "model.onnx", rtol=1e-3, atol=1e-4)


def test_static_int8(tmp_path):
    workload = classifier()
    policy = Policy("int8-static", samples=[workload.inputs(8, 32, 32)])
    assert_right_everywhere(workload, tmp_path / "model.onnx", policy, atol=0.02)


@pytest.mark.parametrize(
    ("statement", "is_reached"),
    [("import openvino", True), ("from tests.helpers.onnx_engines import *; import_openvino().convert_model", False)],
)
def test_openvinos_telemetry_is_never_imported(statement, is_reached, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("print('reached'); raise ImportError")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {statement}"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert ("reached" in printed) == is_reached
