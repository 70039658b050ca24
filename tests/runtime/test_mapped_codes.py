"""With `low_memory`, int8 weights are multiplied where they lie."""

import json

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn

from tests.helpers.experts import Mixture
from tests.runtime.test_memory import needs_mapping
from tracemark import Converter
from tracemark.runtime import Model

pytestmark = needs_mapping


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.odd = nn.Embedding(50, 128), nn.Linear(48, 128)

    def forward(self, x):
        hidden = self.odd(x[..., :48]) + self.table(x[..., 0].long().clamp(0, 49))
        return hidden @ self.table.weight.T


@pytest.mark.parametrize("build", [Tied, lambda: Mixture("summed")], ids=["tied", "in branches"])
def test_a_few_rows_expand_no_weight_and_any_number_gives_the_same(build, tmp_path, monkeypatch):
    module, path = build().eval().requires_grad_(False), tmp_path / "m.tmk"
    converter = Converter().add_pytorch_module(module, (torch.ones(2, 3, 64),), dynamic_shapes=({0: "a", 1: "b"},))
    converter.convert(precision="int8", check=False).save_asset(path)
    usual, settings = Model.open(path, threads=1), ort.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    monkeypatch.setattr(ort, "SessionOptions", lambda: settings)
    mapped, spoiled = Model.open(path, threads=1, low_memory=True), torch.randn(1, 3, 64)
    spoiled[0, 1, 7], spoiled[0, 2] = torch.nan, 0

    def assert_same(x):
        wanted = usual.run(x)["output"]
        np.testing.assert_allclose(mapped.run(x)["output"], wanted, atol=0.02 * np.nanmax(abs(wanted), initial=0))

    for x in (torch.randn(1, 1, 64), torch.randn(2, 3, 64), spoiled):
        assert_same(x)
    with open(mapped._pipeline("main").whole.session.end_profiling()) as file:
        kinds = {event["args"].get("op_name") for event in json.load(file)}
    assert "MatMulIntegerToFloat" in kinds and "MatMulNBits" not in kinds
    for x in (torch.randn(0, 3, 64), torch.randn(30, 20, 64)):
        assert_same(x)
