import pytest
import torch
from torch import nn

from tests.support.parity import assert_matches, op_kinds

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
    trials = [(torch.randn(n, 3, 3) * scale,) for n, scale in ((2, 1), (1, 100), (5, 1), (0, 1))]
    trials[2][0][1, 1, 1] = torch.nan
    program = assert_matches(LAYERS[name]().eval(), *trials, dynamic=[(0,)])
    assert op_kinds(program).count("recurrent") == 2


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU])
def test_float64_with_an_initial_state_and_no_batch(layer):
    assert_matches(layer(3, 4).double(), (torch.randn(5, 3).double(), torch.randn(1, 4).double()), atol=1e-12)


def test_dynamic_length():
    trials = [(torch.randn(length, n, 3),) for length, n in ((4, 2), (1, 1), (7, 3))]
    assert_matches(nn.LSTM(3, 4), *trials, dynamic=[(0, 1)])


def test_cells():
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.gru, self.lstm = nn.RNNCell(3, 4), nn.GRUCell(3, 4), nn.LSTMCell(3, 4)

        def forward(self, x):
            hidden = self.plain(x)
            return self.lstm(x, (self.gru(x, hidden), hidden))

    assert_matches(Cells(), *[(torch.randn(n, 3),) for n in (2, 1, 5)], dynamic=[(0,)])
