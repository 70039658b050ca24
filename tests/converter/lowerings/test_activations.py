import math

import onnx
import pytest
import torch
import torch.nn.functional as F

from tests.helpers.extremes import assert_all_match, hard_floats, relative
from tests.helpers.parity import assert_matches, convert, onnx_nodes

SMOOTH = [F.softplus, F.logsigmoid, F.mish, torch.sigmoid, lambda x: F.softplus(x, 2, 1), lambda x: F.celu(x, 0.5)]
OTHERS = [F.elu, F.selu, F.silu, F.leaky_relu, F.hardsigmoid, F.hardswish, F.relu6, F.hardtanh, F.rrelu, F.hardshrink]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tails_keep_relative_precision(dtype):
    assert_all_match(SMOOTH, hard_floats(dtype), **relative(dtype))


def test_a_result_that_is_returned_or_magnified_keeps_relative_precision():
    functions = [F.elu, F.selu, F.silu, lambda x: x.sigmoid() * 1e6, lambda x: 1 / F.elu(x * 2)]
    assert_all_match(functions, hard_floats(torch.float32), **relative(torch.float32))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_extreme_inputs(dtype, tolerance):
    functions = [*OTHERS, lambda x: F.threshold(x, 0.1, 3)]
    assert_all_match(functions, hard_floats(dtype), rtol=tolerance, atol=tolerance)


def test_a_bfloat16_network_runs_from_a_standard_file():
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2)).bfloat16()
    layers.forward = lambda x: torch.nn.Sequential.forward(layers, x.bfloat16()).float()
    trials = [(torch.randn(batch, 3, 6, 6),) for batch in (2, 1)]
    assert_matches(layers, *trials, dynamic=[(0,)], rtol=2**-7, atol=2**-8)


def test_bfloat16_is_computed_in_float32():
    functions = [lambda x, one=one: one(x.bfloat16()).float() for one in (F.elu, F.softplus, F.hardsigmoid, F.relu6)]
    assert_all_match(functions, hard_floats(torch.float32), rtol=1e-2, atol=1e-6)


def test_tanh_stays_within_one():
    assert_matches(lambda x: x.tanh().abs() <= 1, (torch.linspace(-10, 10, 5000),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_prelu_has_a_slope_for_each_channel(dtype):
    def apply(x, slopes):
        return F.prelu(x, slopes), F.prelu(x[..., 0], slopes), F.prelu(x[0, 0], slopes[:1]), F.prelu(x.sum(), slopes[0])

    trials = [(torch.randn(n, 3, 3, dtype=dtype), torch.randn(3, dtype=dtype)) for n in (2, 1)]
    assert_matches(apply, *trials, dynamic=[(0,), ()])


def test_safe_softmax_gives_zeros_for_a_hidden_row():
    x = torch.tensor([[-math.inf, -math.inf], [0.0, -math.inf], [math.nan, -math.inf], [1.0, 2.0]])
    assert_matches(lambda x: torch.ops.aten._safe_softmax(x, -1), (x,))


def test_common_activations_between_layers_are_single_kernels(tmp_path):
    functions = (F.leaky_relu, F.elu, F.hardsigmoid, F.relu6, F.softplus, F.silu)
    convert(lambda x: [one(x) @ x for one in functions], (torch.eye(3),)).save_onnx(tmp_path / "model.onnx")
    kinds = {node.op_type for node in onnx_nodes(onnx.load(tmp_path / "model.onnx").graph)}
    kinds -= {"Greater", "Where"}  # which keep Softplus from overflowing in OpenCV
    assert kinds == {"LeakyRelu", "Elu", "HardSigmoid", "Clip", "Softplus", "Sigmoid", "Mul", "MatMul"}


def test_a_nan_or_an_infinity_spoils_its_whole_row_of_a_float64_log_softmax():
    x = torch.randn(4, 3, dtype=torch.float64)
    x[:3, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_matches(lambda x: (x.log_softmax(0), x.log_softmax(1)), (x,), (x[:0],), dynamic=[(0,)])
