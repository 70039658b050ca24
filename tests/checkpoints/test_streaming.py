import weakref
from collections import UserDict

import pytest
import torch
from torch import nn

import tracemark
from tracemark.checkpoints import weightless
from tracemark.support import threads

X = torch.ones(2, 128)


def stack():
    return nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(128, 128, bias=False), nn.Tanh())))


class Watched(UserDict):
    """Hands out copies, and notes the most that were alive at once."""

    alive = most = 0

    def __getitem__(self, key):
        array = self.data[key].numpy().copy()
        self.alive += 1
        self.most = max(self.most, self.alive)
        weakref.finalize(array, self.release)
        return torch.from_numpy(array)

    def release(self):
        self.alive -= 1


@pytest.fixture(scope="module")
def programs():
    with weightless():
        empty = stack()
    return tracemark.export(stack(), (X,)), tracemark.export(empty, (X,))


@pytest.mark.parametrize("precision", [None, "fp16", "int8"])
@pytest.mark.parametrize("save", [tracemark.Program.save_onnx, tracemark.Program.save_asset])
def test_weights_pass_through_a_few_at_a_time(tmp_path, monkeypatch, programs, precision, save):
    monkeypatch.setattr(threads, "_MOST_WAITING_BYTES", 0)
    real, empty = (tracemark.Converter().add_exported_program(one) for one in programs)
    weights = Watched({key: tensor.detach() for key, tensor in programs[0].state_dict.items()})
    save(real.convert(precision=precision), tmp_path / "real")
    save(empty.convert(precision=precision, weights=weights), tmp_path / "bound")
    # Each of the threads that hash can hold its last weight for a moment longer.
    assert 1 <= weights.most <= 3
    assert (tmp_path / "bound").read_bytes() == (tmp_path / "real").read_bytes()
