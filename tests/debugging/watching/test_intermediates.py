import inspect

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.planting import line_at, saved
from tests.helpers.tracing import line_with
from tracemark.debugging import Capture, capture, find_first
from tracemark.errors import ArtifactError, UsageError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 5), nn.Sequential(nn.Linear(5, 6), nn.Tanh())

    def forward(self, x):
        large = self.first(x) * 1000
        return self.second(large).bfloat16().reshape(x.shape[0] * 2, 3)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    path, module = tmp_path_factory.mktemp("net") / "m.tmk", Net()
    saved(path, module, torch.ones(2, 4), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    return path, module.requires_grad_(False), torch.linspace(-1, 1, 12).reshape(3, 4)


def test_capture_by_module_and_line(net):
    path, module, x = net
    line = f"test_intermediates.py:{inspect.getsourcelines(Net.forward)[1] + 1}"
    captured = capture(path, (x,), [line, "second"])
    assert [one.operation.kind for one in captured] == ["Gemm", "Mul", "Gemm", *["Tanh", "Clip"][: len(captured) - 3]]
    np.testing.assert_allclose(captured["first"], module.first(x), atol=1e-6)
    np.testing.assert_allclose(captured[line], module.first(x) * 1000, atol=1e-3)
    np.testing.assert_allclose(captured["second"], module.second(module.first(x) * 1000), atol=1e-3)


def test_a_capture_survives_saving(net, tmp_path):
    captured = capture(net[0], {"x": net[2]}, "")
    captured.save(tmp_path / "c.npz")
    loaded = Capture.load(tmp_path / "c.npz")
    assert (loaded, str(loaded), loaded["output"].dtype.name) == (captured, str(captured), "bfloat16")
    assert all(np.array_equal(a.array, b.array) for a, b in zip(loaded, captured, strict=True))
    np.savez(tmp_path / "other.npz", np.ones(2))
    with pytest.raises(ArtifactError, match=r"not written by Capture\.save"):
        Capture.load(tmp_path / "other.npz")


def test_find_first(net):
    path, _, x = net
    found = find_first(path, (x,), lambda array: abs(array) > 50)
    assert line_at(found.operation.origins[0], __file__) == "large = self.first(x) * 1000"
    assert find_first(path, (x,), lambda array: abs(array).max() > 50, at="second").operation.kind == "Gemm"
    assert find_first(path, (x,), np.isnan) is None


@pytest.mark.parametrize(
    ("at", "message"), [("third", "no op outside control flow is at 'third'"), (3, "takes a line")]
)
def test_a_choice_of_nothing_is_refused(net, at, message):
    with pytest.raises(UsageError, match=message):
        capture(net[0], (net[2],), at)


class Attention(torch.nn.Module):
    def forward(self, q, k, v, future):
        weights = (q @ k.transpose(-1, -2) / 2).masked_fill(future, -torch.inf).softmax(-1)  # weights
        return weights @ v  # mixed


def test_a_line_inside_a_fusion_is_refused_with_the_nearest_tensor(tmp_path):
    q, k, v, future = inputs = (*(torch.randn(1, 2, 5, 4) for _ in range(3)), torch.ones(5, 5).triu(1).bool())
    saved(tmp_path / "m.tmk", Attention(), q, k, v, future)
    weights, mixed = (f"test_intermediates.py:{line_with(mark)}" for mark in ("weights", "mixed"))
    captured = capture(tmp_path / "m.tmk", inputs, weights)
    np.testing.assert_allclose(captured[mixed], Attention()(*inputs), atol=1e-6)
    with pytest.raises(UsageError, match="was fused with other code") as caught:
        captured[weights]
    nearest = str(caught.value).split("'")[1]
    np.testing.assert_allclose(captured[nearest] @ v.numpy(), captured[mixed], atol=1e-6)
