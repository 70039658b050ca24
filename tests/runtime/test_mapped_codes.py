"""With `low_memory`, int8 weights are multiplied where they lie."""

import json

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backends.test_quantized_models import COLUMNS, ROWS, WEIGHTS, weight_only
from tests.backends.test_quantized_models import Model as Quantized
from tests.helpers.experts import Mixture
from tests.helpers.needs import swept_except
from tests.helpers.parity import arrays, assert_same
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


def opened(module, example, folder, monkeypatch, **conversion):
    """The model as it usually loads, the same with `low_memory`, and a function that lists what the second has run."""
    converter, path = Converter().add_pytorch_module(module, (example,), dynamic_shapes=({0: "a"},)), folder / "m.tmk"
    converter.convert(check=False, **conversion).save_asset(path)
    usual, settings = Model.open(path, threads=1), ort.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(folder / "profile")
    monkeypatch.setattr(ort, "SessionOptions", lambda: settings)
    mapped = Model.open(path, threads=1, low_memory=True)

    def kinds():
        with open(mapped._pipeline("main").whole.session.end_profiling()) as file:
            return {event["args"].get("op_name") for event in json.load(file)}

    return usual, mapped, kinds


@pytest.mark.parametrize("build", [Tied, lambda: Mixture("summed")], ids=["tied", "in branches"])
def test_a_few_rows_expand_no_weight_and_any_number_gives_the_same(build, tmp_path, monkeypatch):
    module, spoiled, many = build().eval().requires_grad_(False), torch.randn(1, 3, 64), torch.randn(400, 3, 64)
    usual, mapped, kinds = opened(module, torch.ones(2, 3, 64), tmp_path, monkeypatch, precision="int8")
    spoiled[0, 1, 7], spoiled[0, 2] = torch.nan, 0

    def same(x):
        wanted, result = usual.run(x)["output"], mapped.run(x)["output"]
        np.testing.assert_allclose(result, wanted, atol=0.02 * np.nanmax(abs(wanted), initial=0))
        return result

    few, _ = same(many[:2]), same(spoiled)
    assert {"MatMulIntegerToFloat", "MatMulNBits"} & kinds() == {"MatMulIntegerToFloat"}
    same(many[:0])
    np.testing.assert_allclose(same(many)[:2], few, atol=2e-4 * abs(few).max())


def tied_codes():
    def forward(self, x, weight):
        return F.linear(x, weight) + F.embedding(x[..., 0].sign().nan_to_num().long() + 1, weight)[..., :ROWS]

    return weight_only(forward, -128, 127, 1)


def scaled_by_input():
    codes, scales = torch.randint(-128, 128, (COLUMNS, COLUMNS), dtype=torch.int8), torch.rand(COLUMNS) / 999
    return Quantized(lambda self, x: F.linear(x, self.codes.float() * self.scales), codes=codes, scales=scales)


OWN_CODES = {
    **{name: WEIGHTS[name] for name in ("int8", "int8, scaled afterwards", "uint8 by group")},
    "tied": tied_codes,
    "scaled by input": scaled_by_input,
    "read twice": lambda: weight_only(lambda self, x, weight: F.linear(x, weight) * F.linear(-x, weight), -99, 99, 1),
}
STILL_EXPANDED = ("scaled by input", "read twice")


@pytest.mark.parametrize("name", swept_except(OWN_CODES, ["int8", "uint8 by group"]))
def test_a_model_that_came_quantised_keeps_the_accuracy_of_floats(name, tmp_path, monkeypatch):
    module, (uneven, spoiled, lopsided) = OWN_CODES[name](), torch.randn(3, 1, 3, COLUMNS)
    module.codes[:, 5] = module.zeros[:, 0, 0] if "group" in name else 0
    _, mapped, kinds = opened(module, torch.randn(2, 3, COLUMNS), tmp_path, monkeypatch)
    uneven[0, 0], uneven[0, 1], lopsided[..., 5] = 0, uneven[0, 1] * 1e-9, torch.tensor([1e3, -1e6, 1e9])
    spoiled[0, 0, 3], spoiled[0, 1, 3] = torch.nan, torch.inf

    def assert_matches(x):
        assert_same([mapped.run(x)["output"]], arrays(module(x)))

    assert_matches(uneven)
    assert_matches(lopsided)
    assert ("Gemm" in kinds()) == (name in STILL_EXPANDED)
    for x in (spoiled, uneven[:0], uneven * (1e30 if "afterwards" in name else 1e36), torch.randn(50, 3, COLUMNS)):
        assert_matches(x)


def test_a_file_at_the_oldest_opset(tmp_path):
    module, x = WEIGHTS["int8"](), torch.randn(1, 3, COLUMNS)
    program = Converter().add_pytorch_module(module, (x,)).convert(check=False)
    program.save_onnx(tmp_path / "m.onnx", target="onnxruntime", opset=17, external_data=True)
    model = Model.open(tmp_path / "m.onnx", low_memory=True)
    assert b"MatMulIntegerToFloat" in model._pipeline("main").whole._model
    assert_same([model.run(x)["output"]], arrays(module(x)))
