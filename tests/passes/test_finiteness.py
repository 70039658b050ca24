"""A quantised model spends no nodes on NaN where none can arise, and still shows each one that can."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.decoders import causal_model, with_cache_as_state
from tests.runtime.test_caches import kernels
from tracemark import Converter
from tracemark.ir.constants import Stored
from tracemark.passes.precision.formats import QUANTIZATIONS, Rounding
from tracemark.passes.precision.quantizers import quantized
from tracemark.runtime import Model


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_decoder_of_tokens_is_proved_finite(family, tmp_path):
    with_cache_as_state(causal_model(family)).convert(precision="int8").save_asset(tmp_path / "m.tmk")
    found = kernels(tmp_path / "m.tmk")
    assert found["MatMulNBits"] and not found["ReduceSum"]


class Spoilt(nn.Module):
    """Spoils one feature of each row that is looked up, on its way to a layer."""

    def __init__(self, spoil):
        super().__init__()
        self.table, self.layer, self.spoil = nn.Embedding(4, 64), nn.Linear(64, 64), spoil
        self.total = nn.Buffer(torch.full((64,), 1e9))

    def forward(self, ids):
        return self.layer(self.spoil(self, self.table(ids)))


def first(value, others=1.0):
    return torch.tensor([value, *[others] * 63])


def growing_state(module, x):
    module.total.mul_(first(1e12))
    return x + module.total * 0


SPOILERS = {
    "a weight": lambda _, x, gain=first(math.nan): x * gain,  # noqa: B008
    "an overflow": lambda _, x, gain=first(1e25): (x * gain).relu() * gain * 0 + (-x * gain).relu() * gain * 0,  # noqa: B008
    "a division": lambda _, x, gain=first(0.0): x * gain / (x * gain),  # noqa: B008
    "a norm of zeros": lambda _, x, gain=first(0.0, 0.0): torch.rms_norm(x * gain, (64,), eps=0.0),  # noqa: B008
    "a state": growing_state,
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_nan_that_can_arise_still_shows(name, tmp_path):
    module, ids = Spoilt(SPOILERS[name]).eval(), torch.arange(4)
    Converter().add_pytorch_module(module, (ids,)).convert(precision="int8", check=False).save_asset(tmp_path / "m.tmk")
    model = Model.open(tmp_path / "m.tmk")
    *_, (want, got) = ((module(ids), model.run(ids)["output"]) for _ in range(3))
    assert want.isnan().all() and np.isnan(got).all()
    assert kernels(tmp_path / "m.tmk")["ReduceSum"]


@pytest.mark.parametrize("rounding", [Rounding.CLIPPED, Rounding.NEAREST])
@pytest.mark.parametrize(("name", "block"), [("int8", 64), ("int4", 32), ("fp8", None), ("int8-dynamic", None)])
def test_scales_stay_within_the_bound_that_spares_computing_them(name, block, rounding):
    weight = torch.stack([torch.ones(64), -torch.ones(64), torch.zeros(64), torch.rand(64) * 2 - 1, first(1.0, 0.0)])
    _, scales = quantized(Stored(weight), QUANTIZATIONS[name], block, torch.float32, None, rounding)
    assert scales.tensor().max() <= scales.peak < 1
