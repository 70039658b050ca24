"""Kernels on a computed tensor that turns out empty. Some kill the process, so the model runs in one of its own."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import tracemark
from tests.helpers.parity import Function, arrays, assert_same, convert

RUNNER = """
import sys, numpy as np, onnxruntime
from tracemark.runtime import Model
session, asset = onnxruntime.InferenceSession("m.onnx"), Model.open("m.tmk")
for name in sys.argv[1:]:
    x = np.load(f"{name}.npy")
    np.savez(name, *session.run(None, {"x": x}), *asset.run(x).values())
"""


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        norms = nn.GroupNorm(2, 8), nn.GroupNorm(1, 8, affine=False), nn.BatchNorm1d(8), nn.AdaptiveAvgPool1d(1)
        self.by_channel = nn.ModuleList(norms)
        self.by_step = nn.ModuleList([nn.LayerNorm(8), nn.RMSNorm(8), nn.Linear(8, 3)])

    def forward(self, x):
        x = x * 2
        heads = x.mT.unflatten(2, (2, 4)).transpose(1, 2)
        return (
            [layer(x) for layer in self.by_channel],
            [layer(x.mT) for layer in self.by_step],
            [F.layer_norm(x, x.shape[2:]), F.rms_norm(x, x.shape[2:]), x @ x.mT, x.softmax(2), x.cumsum(2)],
            [torch.var_mean(x, (0, 2)), F.scaled_dot_product_attention(heads, heads + 1, heads + 2)],
        )


@pytest.mark.filterwarnings("ignore:var_mean")
def test_layers_give_eagers_result_on_nothing(tmp_path):
    model = Layers().eval()
    program = convert(model, (torch.randn(3, 8, 5),), [(0, 2)])
    program.save_onnx(tmp_path / "m.onnx")
    program.save_asset(tmp_path / "m.tmk")
    inputs = {"no_length": torch.randn(2, 8, 0), "no_batch": torch.randn(0, 8, 4), "neither": torch.randn(0, 8, 0)}
    for name, x in inputs.items():
        np.save(tmp_path / f"{name}.npy", x)
    subprocess.run([sys.executable, "-c", RUNNER, *inputs], cwd=tmp_path, check=True)
    for name, x in inputs.items():
        with np.load(tmp_path / f"{name}.npz") as results:
            assert_same(list(results.values()), arrays(model(x)) * 2, where=name)


@pytest.mark.parametrize("layer", [nn.InstanceNorm1d(3), nn.LSTM(3, 2)], ids=["instance norm", "lstm"])
def test_a_size_outside_the_range_fails_the_call_and_not_the_process(layer, tmp_path):
    """ONNX Runtime may run a file's check of the range after the kernel."""
    axis = 2 if isinstance(layer, nn.InstanceNorm1d) else 0
    module = nn.Sequential(Function(lambda x: x.diff(dim=axis)), layer, Function(lambda y: tree_leaves(y)[0] * 2))
    shapes = ({axis: torch.export.Dim("length", min=4, max=99)},)
    converter = tracemark.Converter().add_pytorch_module(
        module, (torch.randn(5, 3, 3).movedim(0, axis),), dynamic_shapes=shapes
    )
    converter.convert().save_onnx(tmp_path / "m.onnx")
    shape = [0 if index == axis else 3 for index in range(3)]
    feed = f"{{'input': numpy.zeros({shape}, 'float32')}}"
    script = f"import numpy, onnxruntime; onnxruntime.InferenceSession('m.onnx').run(None, {feed})"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Non-zero status code" in done.stderr) == (1, True), done.stderr
