import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import assert_matches

aten = torch.ops.aten


def padding(batch, length):
    return torch.arange(length) > torch.arange(batch)[:, None]


def test_encoder_and_decoder_with_masks():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.core = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
            self.align = nn.MultiheadAttention(8, 2, batch_first=True, add_zero_attn=True)

        def forward(self, source, target, padded):
            future = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
            masks = {"src_key_padding_mask": padded, "memory_key_padding_mask": padded}
            decoded = self.core(source, target, tgt_mask=future, tgt_is_causal=True, **masks)
            return self.align(decoded, source, source, key_padding_mask=padded)

    trials = [
        (torch.randn(n, s, 8), torch.randn(n, t, 8), padding(n, s)) for n, s, t in ((3, 3, 4), (1, 1, 1), (6, 6, 2))
    ]
    assert_matches(Translator().eval(), *trials, dynamic=[(0, 1)] * 3)


@pytest.mark.parametrize("norm_first", [False, True])
def test_fast_path_operators(norm_first):
    def fused(x, padded, *weights):
        attention, feed_forward, norms = weights[:4], weights[4:8], weights[8:]
        return (
            aten._transformer_encoder_layer_fwd(
                x, 8, 2, *attention, norm_first, norm_first, 1e-5, *norms, *feed_forward, padded, 1
            ),
            aten._native_multi_head_attention(x, x, x, 8, 2, *attention, padding(5, 5), True, norm_first, 0),
        )

    weights = [one.detach() for one in nn.TransformerEncoderLayer(8, 2, 16).parameters()]
    assert_matches(fused, (torch.randn(3, 5, 8), padding(3, 5), *weights))


def test_flash_attention_with_its_log_sum_exp():
    def attend(q, k, mask):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return (
            flash(q, k, k, 0.0, True),
            flash(q, k, k, attn_mask=mask, scale=0.3),
            flash(q, k, k, 0.0, True, attn_mask=mask),
        )

    mask = torch.randn(3, 5)
    mask[1] = -torch.inf
    assert_matches(attend, (torch.randn(2, 2, 3, 4), torch.randn(2, 2, 5, 4), mask))


def test_dynamic_features_and_unequal_head_groups():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    trials = [tuple(torch.randn(2, heads, 3, features) for heads in (6, 2, 3)) for features in (4, 1, 7)]
    assert_matches(attend, *trials, dynamic=[(3,)] * 3)


def test_a_float32_mask_beside_float16():
    x = torch.randn(1, 2, 3, 4).half()
    assert_matches(F.scaled_dot_product_attention, (x, x, x, torch.full((3, 3), -1e5).triu()), atol=2e-2, rtol=2e-2)
