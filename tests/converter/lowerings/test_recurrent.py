import pytest
import torch
from torch import nn

import tracemark
from tests.helpers.parity import assert_matches, assert_program_matches, convert, export, op_kinds
from tests.helpers.torch_versions import needs_torch
from tracemark.runtime import Model

STACKED = {"num_layers": 2, "bidirectional": True, "batch_first": True}
LAYERS = {
    "tanh": lambda: nn.RNN(3, 4, **STACKED),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False, **STACKED),
    "gru": lambda: nn.GRU(3, 4, **STACKED),
    "lstm": lambda: nn.LSTM(3, 4, dropout=0.5, **STACKED),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, **STACKED),
}

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")


@pytest.mark.parametrize("name", LAYERS)
def test_stacked_two_way_layers(name):
    sizes = (2, 3, 1), (1, 1, 100), (5, 7, 1), (0, 2, 1)
    trials = [(torch.randn(n, length, 3) * scale,) for n, length, scale in sizes]
    trials[2][0][1, 1, 1] = torch.nan
    program = assert_matches(LAYERS[name]().eval(), *trials, dynamic=[(0, 1)])
    assert op_kinds(program).count("recurrent") == 2


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU])
def test_float64_with_an_initial_state_and_no_batch(layer):
    assert_matches(layer(3, 4).double(), (torch.randn(5, 3).double(), torch.randn(1, 4).double()), atol=1e-12)


def test_a_nan_in_the_initial_state_stays():
    hidden = torch.randn(1, 2, 4)
    hidden[0, 1, 2] = torch.nan
    assert_matches(nn.GRU(3, 4), (torch.randn(5, 2, 3), hidden))


def test_a_nan_in_the_memory_reaches_the_other_features_a_step_later():
    class Remembering(nn.LSTM):
        def forward(self, x, hidden, memory):
            return super().forward(x, (hidden, memory))

    hidden, memory = torch.randn(2, 2, 3, 4)
    memory[0, 1, 2] = memory[1, 0, 3] = torch.nan
    trials = [(torch.randn(length, 3, 5), hidden, memory) for length in (3, 1)]
    assert_matches(Remembering(5, 4, bidirectional=True), *trials, dynamic=[(0,), (), ()])


def test_an_infinity_is_refused_since_the_kernel_would_hide_the_nan_it_causes(tmp_path):
    convert(nn.GRU(3, 4), (torch.randn(5, 2, 3),)).save_asset(tmp_path / "m.tmk")
    with pytest.raises(tracemark.ExecutionError, match=r"aten\.gru.* was given an infinity"):
        Model.open(tmp_path / "m.tmk").run(torch.full((5, 2, 3), -torch.inf))


@needs_torch("2.13", "the unrolled layer's state has an axis too many")
def test_torch_can_still_unroll_an_exported_layer():
    layer, given = nn.LSTM(3, 4, batch_first=True), (torch.randn(2, 2, 3),)
    program = tracemark.Converter().add_exported_program(export(layer, given).run_decompositions()).convert()
    assert_program_matches(program, layer, [given])


def test_cells():
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.gru, self.lstm = nn.RNNCell(3, 4), nn.GRUCell(3, 4), nn.LSTMCell(3, 4)

        def forward(self, x):
            hidden = self.plain(x)
            return self.lstm(x, (self.gru(x, hidden), hidden))

    assert_matches(Cells(), *[(torch.randn(n, 3),) for n in (2, 1, 5)], dynamic=[(0,)])
