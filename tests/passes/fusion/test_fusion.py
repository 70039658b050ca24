import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import assert_matches, op_kinds
from tests.helpers.quantized import fused_kinds, saved

ROOT = math.sqrt(2 / math.pi)


def sequences(*extra):
    return [(torch.randn(n, 8) * 2, *extra) for n in (3, 1, 5)]


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        lambda x, w: x / torch.sqrt(1e-6 + (x * x).mean(-1, keepdim=True)) * w,
        lambda x, w: (x.square().mean(-1, keepdim=True) + 1e-6) ** -0.5 * x * w,
    ],
)
def test_rms_norm_is_recognised(norm):
    assert op_kinds(assert_matches(norm, *sequences(torch.randn(8)), dynamic=[(0,), ()], opset=23)) == ["rms_norm"]


def test_rms_norm_absorbs_the_casts_of_a_half_model():
    def norm(x, w):
        wide = x.float()
        return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    inputs = (torch.randn(3, 8).half() * 1000, torch.randn(8).half())
    assert op_kinds(assert_matches(norm, inputs, rtol=2e-3)) == ["rms_norm"]


@pytest.mark.parametrize(
    "gelu",
    [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: (1 + torch.erf(x * 0.7071067811865476)) * x / 2,
        lambda x: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.044715 * torch.pow(x, 3.0)))),
        lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
    ],
)
def test_gelu_is_recognised(gelu):
    assert op_kinds(assert_matches(gelu, *sequences(), dynamic=[(0,)])) == ["gelu"]


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.414)),
        lambda x: x * 0.5 * (1.0 + torch.erf(x.sin() / math.sqrt(2.0))),
        lambda x: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.04 * x**3))),
        lambda x: 0.5 * x * (2.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        lambda x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: x / (torch.sqrt(x.pow(2).mean(-1, keepdim=True)) + 1e-2),
        lambda x: (x @ x.T).softmax(0) @ x,
        lambda x: (x @ x.T).masked_fill(x[:, :1] > 0, -1e9).softmax(-1) @ x,
    ],
)
def test_lookalikes_are_left_alone(lookalike):
    assert not {"gelu", "rms_norm", "attention"} & set(op_kinds(assert_matches(lookalike, (torch.randn(5, 8),))))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize(
    "masked",
    [
        lambda scores, hidden: scores * 0.3,
        lambda scores, hidden: scores / 2 + hidden * -5.0,
        lambda scores, hidden: (scores / 2).masked_fill(hidden, -math.inf),
    ],
)
def test_attention_is_recognised(masked, batch):
    def attend(q, k, v, hidden):
        return masked(q @ k.transpose(-1, -2), hidden).softmax(-1) @ v

    def trial(queries, keys):
        hidden = torch.rand(queries, keys) < 0.3
        hidden[0] = True  # gives NaN in eager, and so must here
        return torch.randn(*batch, queries, 4), torch.randn(*batch, keys, 4), torch.randn(*batch, keys, 6), hidden

    dynamic = [(len(batch),)] * 3 + [(0, 1)]
    found = op_kinds(assert_matches(attend, trial(3, 5), trial(1, 1), trial(6, 2), dynamic=dynamic))
    assert "attention" in found
    assert not {"softmax", "matmul"} & set(found)


def test_repeated_key_heads_are_not_copied():
    def attend(q, k):
        repeated = k[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
        return F.scaled_dot_product_attention(q, repeated, repeated)

    trials = [(torch.randn(2, 6, n, 4), torch.randn(2, 2, n + 2, 4)) for n in (3, 1)]
    assert op_kinds(assert_matches(attend, *trials, dynamic=[(2,), (2,)])) == ["attention"]


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "kinds"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), (4, 5, 5), ["conv"]),
        (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6), (4, 5), ["conv"]),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (4,), ["linear"]),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (6, 4), ["linear", "batch_norm"]),
    ],
)
def test_batch_norm_folds_into_the_layer_before_it(layer, norm, shape, kinds):
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        tensor.data.uniform_(0.5, 2)
    trials = [(torch.randn(n, *shape),) for n in (2, 1)]
    program = assert_matches(nn.Sequential(layer, norm).eval(), *trials, dynamic=[(0,)])
    assert [kind for kind in op_kinds(program) if kind in ("conv", "linear", "batch_norm")] == kinds


def test_rms_norm_over_an_axis_that_may_be_empty():
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    assert_matches(norm, (torch.randn(2, 3),), (torch.randn(2, 0),), dynamic=[(1,)], opset=23)


def test_onnxruntime_leaves_the_scale_out_of_a_product_with_given_keys(tmp_path):
    def attend(x, k, v):
        return F.scaled_dot_product_attention(x.unflatten(2, (2, 8)).transpose(1, 2), k, v)

    trials = [(torch.randn(1, n, 16), torch.randn(1, 2, 9, 8), torch.randn(1, 2, 9, 8)) for n in (3, 1)]
    program = assert_matches(attend, *trials, dynamic=[(1,), (), ()])
    assert fused_kinds(saved(program, attend, trials, tmp_path, "onnxruntime", 23))["Mul"] == 1
