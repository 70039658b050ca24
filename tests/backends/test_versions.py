"""The opset and the IR version that a file declares, and the release of ONNX Runtime that an asset asks for."""

from functools import partial

import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import DYNAMIC, arrays, assert_same, convert, export, onnx_session, run_onnx
from tests.helpers.precision import at, on_runtime, relative_error, simulated
from tracemark import ArtifactError, Converter
from tracemark.formats.opening import open_artifact
from tracemark.precision import Policy
from tracemark.runtime import Model


def versions(path):
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    return model.opset_import[0].version, model.ir_version


def warped(x):
    return F.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=False)


def scattered(reduce):
    return lambda x: x.scatter_reduce(3, (x > 0).long(), x * 2, reduce)


NEEDED = {
    "convolution and pooling": (lambda x: F.avg_pool2d(F.conv2d(x, x[:, :, :2, :2]), 2), 17, 8),
    "a scatter that adds": (scattered("sum"), 17, 8),
    "a later value of an attribute": (scattered("amax"), 18, 8),
    "axes as an input": (lambda x: x.mean(1), 18, 8),
    "a later dtype": (lambda x: x.to(torch.float8_e4m3fn).float(), 19, 9),
    "a later operator": (F.gelu, 20, 8),
    "one in a branch": (lambda x: torch.cond(x[0, 0, 0, 0] > 0, F.gelu, torch.neg, (x,)), 20, 8),
    "a mode that was renamed": (warped, 20, 8),
    "an axis that moved": (lambda x: torch.view_as_real(torch.fft.rfft(x, dim=2)), 20, 8),
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_file_declares_the_lowest_versions_that_its_nodes_need(name, tmp_path):
    (function, *expected), x, path = NEEDED[name], torch.randn(1, 2, 8, 8), tmp_path / "m.onnx"
    convert(function, (x,)).save_onnx(path)
    assert versions(path) == tuple(expected)
    assert_same(run_onnx(onnx_session(path), arrays(x)), arrays(function(x)))


def test_an_opset_that_is_asked_for_is_kept(tmp_path):
    convert(torch.neg, (torch.ones(2),)).save_onnx(tmp_path / "m.onnx", opset=23)
    assert versions(tmp_path / "m.onnx") == (23, 8)


@pytest.mark.parametrize(
    ("name", "block_size", "opset", "expected"),
    [
        ("int8", 0, None, (19, 8)),
        ("int8-static", None, None, (19, 8)),
        ("int8-dynamic", None, None, (18, 8)),
        ("int8", None, None, (21, 8)),
        ("int8", None, 17, (17, 8)),
        ("int4", None, None, (21, 10)),
    ],
)
def test_int8_needs_opset_21_only_for_scales_by_block(name, block_size, opset, expected, tmp_path):
    x, path = torch.randn(5, 128), tmp_path / "m.onnx"
    policy = Policy(name, samples=[(x,)], block_size=block_size)
    program = at(policy, export(nn.Linear(128, 32).requires_grad_(False), (x,)))
    program.save_onnx(path, opset=opset)
    assert versions(path) == expected
    assert relative_error(on_runtime(path, x), simulated(program, x)) < 0.01


class Step(nn.Module):
    def __init__(self, ahead):
        super().__init__()
        self.ahead = ahead

    def forward(self, x, keys, values):
        rows = torch.arange(x.shape[2])[:, None] + keys.shape[2]
        keys, values = torch.cat([keys, x * 2], 2), torch.cat([values, x + 1], 2)
        mask = torch.arange(keys.shape[2]) <= rows + self.ahead
        return F.scaled_dot_product_attention(x, keys, values, mask), keys, values


def save_decoder(path, batch, ahead):
    example, lengths = tuple(torch.randn(batch, 2, n, 8) for n in (3, 5, 5)), ({2: DYNAMIC},) * 3
    pairs = {"keys": "output_1", "values": "output_2"}
    converter = Converter().add_pytorch_module(Step(ahead), example, dynamic_shapes=lengths, state_pairs=pairs)
    converter.convert().save_asset(path)


def save_gram(path, dtype):
    convert(lambda x: x.mT @ x, (torch.ones(2, 3, 4, dtype=dtype),)).save_asset(path)


@pytest.mark.parametrize(
    ("save", "release"),
    [
        (partial(save_decoder, batch=2, ahead=0), "1.24"),
        (partial(save_decoder, batch=1, ahead=1), "1.30"),
        (partial(save_gram, dtype=torch.float32), "1.24"),
        (partial(save_gram, dtype=torch.float64), "1.26"),
    ],
)
def test_an_asset_asks_for_the_release_that_its_nodes_need(save, release, tmp_path):
    save(tmp_path / "m.tmk")
    assert open_artifact(tmp_path / "m.tmk").oldest_onnxruntime == release


def test_an_older_release_refuses_the_asset_in_one_sentence(tmp_path, monkeypatch):
    save_gram(tmp_path / "m.tmk", torch.float64)
    monkeypatch.setattr(ort, "__version__", "1.25.1")
    monkeypatch.setattr(ort, "package_name", "onnxruntime-gpu")
    with pytest.raises(ArtifactError) as caught:
        Model.open(tmp_path / "m.tmk")
    assert str(caught.value) == (
        f"{tmp_path / 'm.tmk'} needs ONNX Runtime 1.26 or later, and 1.25.1 is installed; "
        'upgrade it with: pip install "onnxruntime-gpu>=1.26"'
    )
