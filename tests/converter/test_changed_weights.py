"""A save gives the model as it was converted, or names the weight that has changed since."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tracemark import ConversionError, Converter
from tracemark.partitioning import ByCut
from tracemark.runtime import Model

X = torch.linspace(-1, 1, 2 * 4 * 64).reshape(2, 4, 64)


class Net(nn.Module):
    """The small layers are folded during the conversion, and the large ones are read by each save."""

    def __init__(self):
        super().__init__()
        self.small = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        self.large = nn.Linear(64, 64)
        self.scale = nn.Parameter(torch.rand(64))
        self.register_buffer("table", torch.randn(64, 64).T)
        self.register_buffer("calls", torch.zeros(64, 64))

    def forward(self, x):
        self.calls.add_(1)
        return self.large(self.small(x) * self.scale[None]) @ self.table + self.calls[0]


def converted(**options):
    """The module, its program, and its first result."""
    module = Net().eval()
    want = copy.deepcopy(module)(X).detach()
    return module, Converter().add_pytorch_module(module, (X,)).convert(**options), want


def assert_saves(program, want, path):
    program.save_asset(path)
    np.testing.assert_allclose(Model.open(path).run(X)["output"], want, atol=1e-4)


def optimizer_step(module):
    module(X).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()


def swap_rows(module):
    rows = module.large.weight.detach().numpy()
    rows[[0, 1]] = rows[[1, 0]]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda module: module.large.weight.data.neg_(), "large.weight"),
        (lambda module: module.table[63, 63].add_(1e-3), "table"),
        (lambda module: module.load_state_dict(Net().state_dict()), "scale"),
        (lambda module: module.small[1].running_var.data.add_(1), "small.1.running_var"),
        (lambda module: module.scale.data.add_(1), "scale"),
        (swap_rows, "large.weight"),
        (optimizer_step, "scale"),
    ],
)
def test_a_change_is_refused_by_name(tmp_path, change, name):
    module, program, _ = converted()
    change(module)
    with pytest.raises(ConversionError, match=f"the weight '({name})' has changed since the conversion"):
        program.save_asset(tmp_path / "m.tmk")
    assert not list(tmp_path.iterdir())


def test_every_kind_of_save_refuses_until_the_change_is_undone(tmp_path):
    module, program, want = converted(precision="fp32")
    split = program.partition(ByCut("large"))
    module.large.weight.data.neg_()
    for save in (program.save_onnx, program.save_bundle, program.save_tensorrt, split.save_asset):
        with pytest.raises(ConversionError, match=r"large\.weight"):
            save(tmp_path / "out")
    with pytest.raises(ConversionError, match=r"large\.weight"):
        program.partition(ByCut("large"))
    module.large.weight.data.neg_()
    assert_saves(split, want, tmp_path / "m.tmk")


def test_states_and_replaced_tensors_are_saved_as_they_were(tmp_path):
    module, program, want = converted()
    module(X)
    module.large.weight.data = torch.zeros(64, 64)
    module.half()
    assert_saves(program, want, tmp_path / "m.tmk")
    assert program.check_result.passed
    assert module.large.weight.equal(torch.zeros(64, 64).half())


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights["large.weight"].mul_(2),
        lambda weights: weights.update({"large.weight": weights["large.weight"].T}),
        lambda weights: weights.pop("large.weight"),
    ],
)
def test_a_mapping_of_weights_may_not_change_either(tmp_path, change):
    weights = Net().state_dict()
    program = converted(weights=weights)[1]
    change(weights)
    with pytest.raises(ConversionError, match=r"the weight 'large\.weight' has changed"):
        program.save_onnx(tmp_path / "m.onnx")
