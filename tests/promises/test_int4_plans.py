"""A stored plan with int4 gives the weights that it gave when it was made. The plans are never changed."""

from pathlib import Path

import pytest
import torch

from tests.helpers.precision import on_runtime
from tracemark import Converter
from tracemark.precision import Plan


@pytest.mark.parametrize(("name", "error"), [("v1.json", 1.517071), ("v2.json", 1.448243)])
def test_the_plan_rounds_as_it_did(name, error, tmp_path):
    layer, path = torch.nn.Linear(64, 32, bias=False).eval(), Path(__file__).with_name("int4_plans") / name
    layer.weight.data = weight = (torch.arange(2048.0) * 0.7).sin().pow(3).view(32, 64)
    program = Converter().add_pytorch_module(layer, (torch.eye(64),)).convert(precision=Plan.load(path))
    program.save_asset(tmp_path / "m.tmk")
    assert float((on_runtime(tmp_path / "m.tmk", torch.eye(64)).T - weight).norm()) == pytest.approx(error, rel=1e-5)
    program.precision_plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()
