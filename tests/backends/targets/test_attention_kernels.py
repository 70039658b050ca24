import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import assert_matches, assert_program_matches, convert, op_kinds
from tracemark.debugging import read_debug_infos

LEAST = torch.finfo(torch.float32).min


def heads(x, count):
    return x.unflatten(2, (count, 4)).transpose(1, 2)


def with_sdpa(q, kv, mask):
    return F.scaled_dot_product_attention(heads(q, 4), heads(kv, 2), heads(kv + 1, 2), mask, enable_gqa=True)


def by_hand(q, kv, mask):
    scores = heads(q[..., :8], 2) @ heads(kv, 2).mT / 2
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ heads(kv + 1, 2)


def causal(q, kv, mask):
    return F.scaled_dot_product_attention(heads(q[..., :8], 2), heads(kv, 2), heads(kv + 1, 2), is_causal=True)


def inputs(fill, batch, queries, keys):
    shown = torch.rand(batch, 1, queries, keys) < 0.7
    shown[:, :, :1] = False
    mask = shown if fill is None else torch.where(shown, torch.randn(shown.shape), fill)
    if fill == LEAST:
        mask[:1, :, :1, :1] = -math.inf
    return torch.randn(batch, queries, 16), torch.randn(batch, keys, 8), mask


def kinds(path):
    return [op.kind for op in read_debug_infos(path)[0].operations]


@pytest.mark.parametrize(
    ("attend", "fill"),
    [*((attend, fill) for attend in (with_sdpa, by_hand) for fill in (None, -math.inf, LEAST)), (causal, None)],
)
def test_the_kernel_agrees_with_eager_on_blind_rows_and_empty_tensors(attend, fill, tmp_path):
    trials = [inputs(fill, *sizes) for sizes in ((2, 3, 5), (3, 6, 4), (1, 1, 1))]
    program = assert_matches(attend, *trials, dynamic=[(0, 1), (0, 1), (0, 2, 3)], opset=23)
    assert_program_matches(program, attend, [inputs(fill, *sizes) for sizes in ((0, 3, 5), (2, 0, 5), (2, 3, 0))])
    program.save_asset(tmp_path / "m.tmk")
    program.save_onnx(tmp_path / "m.onnx", opset=23)
    found, has_fallback = kinds(tmp_path / "m.tmk"), attend is by_hand and fill is None
    assert (found.count("Attention"), found.count("Softmax")) == (1, has_fallback)
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node].count("Attention") == 1


@pytest.mark.parametrize("opset", [20, 23])
def test_a_key_that_the_mask_replaces_cannot_spoil_the_result(opset):
    def attend(q, k, v, hidden):
        scores = heads(q, 2) @ heads(k, 2).mT / 2
        return torch.where(hidden, -math.inf, scores).softmax(-1) @ heads(v, 2)

    trials = []
    for bad in (0.0, math.nan, math.inf, -math.inf, 3e38):
        q, k, v = torch.randn(3, 2, 6, 8)
        q[..., :4], k[0, 3:, :4] = q[..., :4].abs() + 4, bad
        trials.append((q, k, v, torch.arange(6) > torch.tensor([0, 1, 2, 2, 2, 2 if bad == 3e38 else 5])[:, None]))
    program = assert_matches(attend, *trials, opset=opset)
    assert "attention" in op_kinds(program)


@pytest.mark.parametrize(("length", "kernel"), [(9, "Attention"), (600, "MultiHeadAttention")])
def test_long_attention_without_a_mask_never_stores_its_scores(length, kernel, tmp_path):
    def attend(x):
        return F.scaled_dot_product_attention(heads(x * 0.5, 2), heads(x.sin(), 2), heads(x.cos(), 2))

    program = assert_matches(attend, *[(torch.randn(n, length, 8),) for n in (2, 1, 0)], dynamic=[(0,)])
    program.save_asset(tmp_path / "m.tmk")
    assert kernel in kinds(tmp_path / "m.tmk")


@pytest.mark.parametrize(("keys", "factor", "scale"), [(0, 1.0, 0.5), (5, 1e-30, 1e-20), (5, 1.0, 1e-50)])
def test_what_the_kernel_always_refuses_is_left_to_plain_ops(keys, factor, scale):
    def attend(q, kv):
        return F.scaled_dot_product_attention(heads(q * factor, 2), heads(kv, 2), heads(kv + 1, 2), scale=scale)

    assert_matches(attend, (torch.randn(2, 3, 8), torch.randn(2, keys, 8)), opset=23)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(40, 50), nn.Parameter(torch.randn(50))

    def forward(self, x):
        return self.scale * self.layer(x)


def test_a_layer_scale_goes_into_the_weights(tmp_path):
    module = Scaled()
    program = convert(module, (torch.randn(2, 3, 40),), [(0,)])
    assert_program_matches(program, module, [(torch.randn(5, 3, 40),)])
    program.save_asset(tmp_path / "m.tmk")
    assert kinds(tmp_path / "m.tmk") == ["FusedMatMul", "Add"]


def test_an_infinite_layer_scale_stays_out_of_the_weights():
    module = Scaled()
    module.scale.data[0] = math.inf
    assert_matches(module, (torch.randn(2, 3, 40),))
