"""Sequences of unequal length: padded, packed and nested."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import pad_packed_sequence

import tracemark
from tests.helpers.needs import swept_except
from tests.helpers.parity import arrays, assert_matches, convert
from tracemark.runtime import Model

sweep = pytest.mark.sweep


def test_either_input_of_pad_sequence_may_be_the_longer():
    def pad(a, b):
        return rnn.pad_sequence([a, b], True, -1.0), rnn.pad_sequence([a, b], padding_side="left")

    trials = [(torch.randn(a, 3), torch.randn(b, 3)) for a, b in ((5, 3), (2, 6), (4, 4), (1, 0))]
    assert_matches(pad, *trials, dynamic=[(0,), (0,)])


class Packed(nn.Module):
    def __init__(self, layer, is_sorted=False, has_state=False):
        super().__init__()
        self.layer, self.before, self.is_sorted, self.has_state = layer, nn.Linear(3, 3), is_sorted, has_state

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=self.is_sorted)
        state = x[None, :, 0, :1].repeat(4, 1, 4) if self.has_state else None
        if self.has_state and isinstance(self.layer, nn.LSTM):
            state = state, -state
        packed, state = self.layer(packed._replace(data=self.before(packed.data)), state)
        whole = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[1])
        return pad_packed_sequence(packed), whole, state, packed.data, packed.batch_sizes


def batch(steps, lengths):
    return torch.randn(len(lengths), steps, 3), torch.tensor(lengths)


LAYERS = {
    "lstm": lambda: Packed(nn.LSTM(3, 4, bidirectional=True)),
    "deep-lstm": lambda: Packed(nn.LSTM(3, 4, 2, bidirectional=True), has_state=True),
    "projected-lstm": lambda: Packed(nn.LSTM(3, 4, proj_size=2, bias=False), is_sorted=True),
    "deep-gru": lambda: Packed(nn.GRU(3, 4, 2, bidirectional=True), has_state=True),
    "rnn": lambda: Packed(nn.RNN(3, 4, nonlinearity="relu"), is_sorted=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", swept_except(LAYERS, ["lstm"]))
def test_a_recurrent_layer_stops_at_each_length(name):
    model = LAYERS[name]().eval()
    trials = [batch(5, [5, 3, 2]), batch(8, [7, 7, 4, 1]), batch(1, [1]), batch(4, [2])]
    assert_matches(model, *trials, *[batch(6, [2, 6, 2, 5])] * (not model.is_sorted), dynamic=[(0, 1), (0,)])


def test_lengths_that_eager_rejects_are_refused(tmp_path):
    def pack(x, lengths):
        return pad_packed_sequence(rnn.pack_padded_sequence(x, lengths, batch_first=True), total_length=4)

    convert(pack, batch(5, [4, 3, 2]), [(0, 1), (0,)]).save_asset(tmp_path / "model.tmk")
    model = Model.open(tmp_path / "model.tmk", threads=1)
    for lengths, fault in (([2, 3], "decreasing order"), ([3, 0], "greater than 0"), ([5, 1], "total_length")):
        with pytest.raises(tracemark.ExecutionError, match=fault):
            model.run(*arrays(batch(5, lengths)))


@sweep
def test_a_sequence_that_is_packed_by_hand():
    def unpack(a, b):
        packed = rnn.pack_sequence([a, b], enforce_sorted=False)
        return pad_packed_sequence(rnn.PackedSequence(packed.data, packed.batch_sizes.clone(), packed.sorted_indices))

    assert_matches(unpack, *[(torch.randn(a, 3), torch.randn(b, 3)) for a, b in ((5, 3), (1, 6))], dynamic=[(0,), (0,)])


def jagged(*offsets):
    return [(torch.randn(one[-1], 4), torch.tensor(one)) for one in offsets]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_passes_through_layers():
    weight = torch.randn(3, 4)

    def layers(values, offsets):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets)
        hidden = F.linear(F.layer_norm(2 * rows + rows / weight[0], (4,)), weight).relu()
        listed = torch.nested.nested_tensor([values, values[:2]], layout=torch.jagged)
        return (
            *(hidden.sum(1), hidden.mean(1), hidden.softmax(-1).values(), listed.to_padded_tensor(0.0)),
            *(hidden.to_padded_tensor(-1.0), hidden.to_padded_tensor(0.0, (3, 4, 3))),
        )

    assert_matches(layers, *jagged([0, 2, 7, 8], [0, 6, 7, 11], [0, 0, 3]), dynamic=[(0,), (0,)])


def test_what_mixes_the_rows_of_a_nested_tensor_is_refused():
    def mix(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2).values()

    line = mix.__code__.co_firstlineno + 1
    with pytest.raises(tracemark.ConversionError, match=rf"(?s)`transpose` of a nested.*to_padded_tensor.*\.py:{line}"):
        convert(mix, *jagged([0, 2, 7]))
