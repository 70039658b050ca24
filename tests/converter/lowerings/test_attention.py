import pytest
import torch
import torch.nn.functional as F

from tests.helpers.parity import assert_matches


def heads(batch, count, length, features=4):
    return torch.randn(batch, count, length, features)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [6, 2, 1])
def test_grouped_and_causal(key_heads, causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.8, enable_gqa=True)

    sizes = [(2, 3, 5), (1, 1, 1), (3, 7, 2)]
    trials = [(heads(b, 6, q), heads(b, key_heads, k), heads(b, key_heads, k)) for b, q, k in sizes]
    assert_matches(attend, *trials, dynamic=[(0, 2)] * 3)


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(additive):
    def attend(x, valid):
        allowed = valid[:, None, :, None] & valid[:, None, None, :]
        return F.scaled_dot_product_attention(x, x, x, torch.where(allowed, 0.0, -torch.inf) if additive else allowed)

    trials = [(heads(2, 2, n), torch.arange(n) < torch.tensor([[kept], [n]])) for n, kept in ((5, 3), (4, 0), (1, 0))]
    assert_matches(attend, *trials, dynamic=[(2,), (1,)])


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 2, 3)])
def test_any_rank_with_a_broadcast_mask(batch):
    q, k, v = torch.randn(*batch, 3, 4), torch.randn(*batch, 5, 4), torch.randn(*batch, 5, 6)
    assert_matches(F.scaled_dot_product_attention, (q, k, v, torch.randn(3, 5)))


def test_keys_of_a_higher_rank_than_the_queries():
    q, k = torch.randn(2, 3, 4), torch.randn(3, 2, 2, 5, 4)
    assert_matches(F.scaled_dot_product_attention, (q, k, k.flip(0), torch.randn(3, 1, 1, 3, 5)))


def test_no_mask_at_a_fixed_length():
    trials = [(heads(n, 2, 5), heads(n, 2, 7), heads(n, 2, 7)) for n in (2, 1, 3)]
    assert_matches(F.scaled_dot_product_attention, *trials, dynamic=[(0,)] * 3)
