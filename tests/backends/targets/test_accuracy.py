"""Results stay about as accurate as eager's at sizes far from the example's."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tracemark
from tests.helpers.parity import Function, arrays, assert_matches, convert, onnx_nodes, onnx_session, run_onnx
from tracemark.runtime import Model


def offset_noise(*shape):
    """The mean dwarfs the spread, so an error in it shows."""
    return torch.randn(shape) / 500 + 0.7


def two_levels(*shape):
    """Equal terms all round the same way."""
    x = torch.full(shape, 0.7)
    x.view(-1)[: x.numel() // 3] = 0.3
    return x


def assert_as_accurate_as_eager(model, example, dynamic, inputs, folder):
    """Measured against float64, the error may be ten times eager's plus 1e-4 of the largest value."""
    model = (model if isinstance(model, nn.Module) else Function(model)).eval()
    program = convert(model.function if isinstance(model, Function) else model, (example,), dynamic and [dynamic])
    program.save_onnx(folder / "m.onnx")
    program.save_asset(folder / "m.tmk")
    session, asset = onnx_session(folder / "m.onnx"), Model.open(folder / "m.tmk", threads=1)
    for x in inputs:
        truths, eagers = arrays(copy.deepcopy(model).double()(x.double())), arrays(model(x))
        for results in (run_onnx(session, [x.numpy()]), asset.run(x.numpy()).values()):
            for position, (got, eager, truth) in enumerate(zip(results, eagers, truths, strict=True)):
                allowed = 10 * np.abs(eager - truth).max() + 1e-4 * np.abs(truth).max()
                assert np.abs(got - truth).max() <= allowed, (position, x.shape)


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_over_far_more_terms_than_the_example_had(axis, tmp_path):
    def reductions(x):
        totals = x.sum(axis), x.mean(axis), x.cumsum(axis), x.var(axis), x.std(axis), x.logsumexp(axis)
        return totals, x.norm(1, axis), F.normalize(x, dim=axis), F.mse_loss(x, x / 2), (1 + x / 1e6).prod(1 - axis)

    inputs = [make(length, 2) for length in (1000, 16_000, 300_000) for make in (offset_noise, two_levels)]
    inputs = [x.transpose(0, axis).contiguous() for x in (*inputs, torch.randn(1000, 2) / 1000 + 100)]
    assert_as_accurate_as_eager(reductions, inputs[0].narrow(axis, 0, 5).clone(), (axis,), inputs, tmp_path)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        untracked = nn.BatchNorm2d(2, track_running_stats=False)
        self.layers = nn.ModuleList([nn.InstanceNorm2d(2, affine=True), nn.GroupNorm(1, 2), untracked])
        for parameter in self.parameters():
            parameter.data.uniform_(0.5, 2)

    def forward(self, x):
        whole = F.layer_norm(x, x.shape[1:]), F.rms_norm(x, x.shape[1:], eps=1e-6), F.adaptive_avg_pool2d(x, 1)
        return [layer(x) for layer in self.layers], whole


def test_norms_of_images_far_larger_than_the_example(tmp_path):
    inputs = [make(1, 2, *size) for size in ((20, 20), (180, 180), (540, 960)) for make in (offset_noise, two_levels)]
    assert_as_accurate_as_eager(Norms(), torch.rand(1, 2, 5, 6), (2, 3), inputs, tmp_path)


def test_norms_of_a_large_image_of_fixed_size(tmp_path):
    inputs = [offset_noise(1, 2, 720, 1280), two_levels(1, 2, 720, 1280)]
    assert_as_accurate_as_eager(Norms(), inputs[0], None, inputs, tmp_path)


@pytest.mark.filterwarnings("ignore:.*has fp16 ops")
def test_a_long_float16_mean():
    assert_matches(lambda x: x.mean(0), *[(torch.full((n, 2), 0.1).half(),) for n in (3, 10**6)], dynamic=[(0,)])


def test_a_running_product_does_not_drift(tmp_path):
    factors = torch.full((20_000,), 1 + 2**-23)
    factors[0] = 1.4
    assert_as_accurate_as_eager(lambda x: x.cumprod(0), factors[:5].clone(), (0,), [factors], tmp_path)


@pytest.mark.parametrize(("most", "sums"), [(1000, 1), (10**6, 2)])
def test_a_sum_pays_for_accuracy_only_if_its_range_needs_it(most, sums, tmp_path):
    shapes = (({0: Dim("rows", max=most)},),)
    exported = tracemark.export(Function(lambda x: x.sum(0)), (torch.ones(3, 2),), dynamic_shapes=shapes)
    tracemark.Converter().add_exported_program(exported).convert().save_onnx(tmp_path / "m.onnx")
    nodes = list(onnx_nodes(onnx.load(tmp_path / "m.onnx").graph))
    widenings = [node for node in nodes if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.DOUBLE]
    assert ([node.op_type for node in nodes].count("ReduceSum"), len(widenings)) == (sums, sums - 1)


@pytest.mark.filterwarnings("ignore:.*computed in fp32")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: 1 / torch.where(x == 0, x, y),
        lambda x, y: 2 / torch.where(x != 0, x, y).T,
        lambda x, y: torch.atan2(torch.where(x <= y, x, y), -torch.ones_like(x)),
        lambda x, y: torch.ones_like(x).copysign(x.masked_fill(y == 0, -0.0)),
        lambda x, y: 1 / torch.heaviside(x, y),
    ],
)
def test_a_chosen_zero_keeps_its_sign_where_that_shows(function, dtype):
    x, y = torch.tensor([[[-0.0, 0.0, -0.0, -2.0, -torch.inf]], [[0.0, -0.0, -0.0, 4.0, 1.0]]], dtype=dtype)
    assert_matches(function, (x, y))


@pytest.mark.parametrize("guard", [lambda n: torch.where(n == 0, 1.0, n), lambda n: torch.where(n > 1e-6, n, 1.0)])
def test_a_guard_against_dividing_by_zero_gains_no_node(guard, tmp_path):
    convert(lambda n: 3 * n / guard(n), (torch.randn(4),)).save_onnx(tmp_path / "m.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node].count("Where") == 1


def test_a_long_product_does_not_overflow_on_the_way_to_zero(tmp_path):
    convert(lambda x: x.prod(), (torch.rand(5),), [(0,)]).save_asset(tmp_path / "m.tmk")
    assert Model.open(tmp_path / "m.tmk").run([3.0] * 200 + [0.0])["output"] == 0
