"""An engine cannot fail on its data, so ONNX Runtime makes its checks. The engines are real, and the GPU simulated."""

import pytest
import torch

from tests.helpers import simulated_gpu
from tests.helpers.engines import save
from tests.helpers.parity import arrays, assert_same, convert
from tracemark import ConversionError, ExecutionError
from tracemark.runtime import Model

IDS, SCALE = torch.tensor([0, 2, 1]), torch.tensor(1.5)


class Lookups(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(3, 8)

    def forward(self, ids, scale):
        rows = self.table(ids)
        torch._assert_async(scale > 0, "the scale must be positive")
        return rows[scale.long().view(1)] * scale


@pytest.fixture
def simulated(monkeypatch):
    simulated_gpu.remember_graphs(monkeypatch)
    return simulated_gpu.Device(monkeypatch)


def test_checks_run_before_and_after_the_engine(simulated, tmp_path):
    module = Lookups()
    program = convert(module, (IDS, SCALE), [(0,), ()])
    parts = save(program, tmp_path, {"ids": [(1,), (3,), (9,)]}, strict=True)
    assert sorted(parts) == ["main", "main_input_checks", "main_result_checks"]
    model = Model.open(tmp_path)
    assert_same(list(model.run(*arrays((IDS[:2], SCALE))).values()), arrays(module(IDS[:2], SCALE)))
    for ids in (IDS - 1, IDS + 1):
        with pytest.raises(ExecutionError, match=r"embedding.* in table\): expected indices from 0 to 2"):
            model.run(*arrays((ids, SCALE)))
    with pytest.raises(ExecutionError, match=r"test_checks\.py:\d+.*the scale must be positive"):
        model.run(*arrays((IDS, -SCALE)))


def test_indices_that_are_proved_need_no_part(tmp_path):
    program = convert(lambda x: x[x.argmax(0)], (torch.randn(4, 4),))
    assert list(save(program, tmp_path, strict=True)) == ["main"]


def test_a_check_of_floats_in_a_branch_cannot_stay_in_an_engine(tmp_path):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x[x.long()], lambda x: x.cos(), (x,))

    with pytest.raises(ConversionError, match="an engine cannot fail on its data"):
        save(convert(model, (torch.ones(4),)), tmp_path, strict=True)
