"""Dynamic sizes add few nodes to a standard ONNX file. `python -m benchmarks.node_counts` compares real models."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.onnx_engines import ENGINES
from tests.helpers.parity import arrays, assert_matches, assert_same, convert, onnx_nodes, onnx_session, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:the converted model does not take every size")

ANY_IMAGE = [(0, 2, 3)]


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.main, self.skip = nn.Conv2d(channels, 2 * channels, 3, 2, 1), nn.Conv2d(channels, 2 * channels, 1, 2)

    def forward(self, x):
        return F.relu(self.main(x) + self.skip(x))


def residual_network():
    stem = nn.Conv2d(3, 4, 7, 2, 3), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*stem, Residual(4), Residual(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 16, 8, 8), nn.Parameter(torch.randn(1, 16, 4, 4))
        self.norm, self.projections = nn.LayerNorm(16), nn.ModuleList(nn.Linear(16, 16) for _ in "qkv")

    def forward(self, x):
        x = self.patches(x)
        x = (x + F.interpolate(self.positions, x.shape[2:], mode="bicubic")).flatten(2).transpose(1, 2)
        heads = (one(self.norm(x)).unflatten(2, (2, 8)).transpose(1, 2) for one in self.projections)
        return x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def thumbnail(x):
    return F.interpolate(x, (6, 5), mode="bilinear", antialias=True)


def images(*sizes):
    return [(torch.randn(batch, 3, height, width),) for batch, height, width in sizes]


def saved_kinds(program, path, **options):
    program.save_onnx(path, **options)
    return [node.op_type for node in onnx_nodes(onnx.load(path).graph)]


@pytest.mark.parametrize(
    ("make", "most"), [(lambda: residual_network().eval(), 15), (VisionTransformer, 37), (lambda: thumbnail, 5)]
)
def test_an_image_of_any_size_takes_few_nodes_and_no_branch(make, most, tmp_path):
    program = assert_matches(make(), *images((2, 32, 48), (1, 17, 70), (3, 64, 25)), dynamic=ANY_IMAGE)
    kinds = saved_kinds(program, tmp_path / "m.onnx")
    assert len(kinds) <= most
    assert "If" not in kinds


def test_the_short_form_of_a_mean_does_not_drift(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 1, 11, padding=5), nn.AdaptiveAvgPool2d(1))
    nn.init.constant_(model[0].bias, 0.7)
    assert "If" not in saved_kinds(convert(model, *images((2, 9, 12)), ANY_IMAGE), tmp_path / "m.onnx")
    (mean,) = run_onnx(onnx_session(tmp_path / "m.onnx"), arrays(torch.zeros(1, 3, 1, 200_000)))
    assert mean.item() == pytest.approx(0.7, rel=1e-6)


def test_a_cheap_tensor_is_widened_only_when_it_is_long(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.AdaptiveAvgPool2d(1))
    assert "If" in saved_kinds(convert(model, *images((2, 9, 12)), ANY_IMAGE), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("dynamic", "options", "has_kernel"),
    [
        ([(0,)], {}, False),
        ([(0,)], {"target": "onnxruntime"}, True),
        (ANY_IMAGE, {}, True),
        (ANY_IMAGE, {"opset": 17}, False),
        (ANY_IMAGE, {"target": "tensorrt"}, False),
    ],
)
def test_an_antialiased_resize_is_one_node_where_that_is_safe(dynamic, options, has_kernel, tmp_path):
    program = convert(thumbnail, *images((2, 16, 19)), dynamic)
    assert ("Resize" in saved_kinds(program, tmp_path / "m.onnx", **options)) == has_kernel


@pytest.mark.parametrize(("engine", "refusal"), [("openvino", "half_pixel_symmetric"), ("opencv", "cannot be loaded")])
def test_an_engine_without_antialiasing_refuses_the_kernel_and_runs_the_formula(engine, refusal, tmp_path):
    (x,), path = *images((2, 16, 19)), tmp_path / "m.onnx"
    program = convert(thumbnail, (x,), ANY_IMAGE)
    program.save_onnx(path)
    with pytest.raises(Exception, match=refusal):
        ENGINES[engine].run(path, arrays(x))
    program.save_onnx(path, opset=17)
    assert_same(ENGINES[engine].run(path, arrays(x)), arrays(thumbnail(x)))
