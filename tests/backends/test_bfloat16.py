"""Whatever is saved in bfloat16, and for whichever target, runs in Tracemark's runtime."""

import pytest
import torch
from torch import nn

from tests.helpers.decoders import causal_model, with_cache_as_state
from tests.helpers.parity import export
from tests.helpers.precision import at, on_runtime, relative_error
from tracemark.precision import Policy
from tracemark.runtime import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*has bf16 ops")

TARGETS = ("standard", "onnxruntime", "tensorrt")
WAYS = {"by a policy": "bf16", "with its interface": Policy("bf16", convert_io=True), "by itself": None}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cond(x.sum() > 0, lambda x: self.block(x) + x, torch.neg, (x,))
        return self.head(x.relu().mean((2, 3))).sigmoid()


def saved(program, folder):
    """Yield an asset, and a bundle for each target."""
    program.save_asset(folder / "m.tmk")
    yield folder / "m.tmk"
    for target in TARGETS:
        program.save_bundle(folder / target, target=target)
        yield folder / target


@pytest.mark.parametrize("way", WAYS)
def test_a_convolutional_model(way, tmp_path):
    dtype = torch.float32 if WAYS[way] else torch.bfloat16
    module, x = Residual().eval().requires_grad_(False).to(dtype), torch.randn(3, 3, 12, 12, dtype=dtype)
    program = at(WAYS[way], export(module, (x[:2],), [(0,)]))
    given = x if way == "by a policy" else x.bfloat16()
    for target in TARGETS:
        program.save_onnx(tmp_path / f"{target}.onnx", target=target)
    for path in (*saved(program, tmp_path), *tmp_path.glob("*.onnx")):
        assert relative_error(on_runtime(path, given), module(x)) < 0.02, path
        assert Model.open(path).outputs[0].dtype == str(given.dtype).removeprefix("torch.")


@pytest.mark.parametrize("way", [pytest.param(way, marks=[pytest.mark.sweep] * bool(WAYS[way])) for way in WAYS])
def test_a_decoder_with_its_cache_as_state(way, tmp_path):
    dtype = torch.float32 if WAYS[way] else torch.bfloat16
    step = causal_model("llama", num_hidden_layers=1).to(dtype).requires_grad_(False)
    step.past = lambda *sizes, past=step.past: [one.to(dtype) for one in past(*sizes)]
    ids, mask = torch.randint(5, 100, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    expected = step(ids, mask, step.past(2, 0))[0]
    for path in saved(with_cache_as_state(step).convert(precision=WAYS[way]), tmp_path):
        model = Model.open(path, threads=1)
        for start, end in ((0, 3), (3, 4), (4, 6)):
            found = torch.tensor(model.run(ids[:, start:end], mask[:, :end])["output_0"].astype("float32"))
            assert relative_error(found, expected[:, start:end]) < 0.03, path
