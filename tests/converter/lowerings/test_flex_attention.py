import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from tests.helpers.parity import assert_matches, convert, op_kinds
from tracemark import ConversionError

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

AXES = [(0, 2)] * 3


def heads(batch, queries, keys, key_heads=4, dtype=torch.float32):
    shapes = (batch, 4, queries, 8), (batch, key_heads, keys, 8), (batch, key_heads, keys, 6)
    return tuple(torch.randn(shape, dtype=dtype) for shape in shapes)


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.pairs = nn.Buffer(torch.randn(4, 20)), nn.Buffer(torch.randn(20, 3))

    def forward(self, q, k, v):
        def score_mod(score, batch, head, row, column):
            bias = self.table[head][row - column] + self.table[0, column] + (self.pairs[row] * self.pairs[column]).sum()
            # The product overflows int32, and the first query sees no key.
            bias = bias + (row * 2654435761 + batch) % 7 / k.shape[2]
            return torch.where(row > column, 5 * torch.tanh(score / 5) + bias, -torch.inf)

        return flex_attention(q, k, v, score_mod, enable_gqa=True, return_aux=AuxRequest(lse=True))


def test_a_score_function_with_tables_grouped_heads_and_statistics():
    assert_matches(Biased(), heads(2, 5, 7, 2), heads(1, 1, 1, 2), heads(3, 9, 4, 2), dynamic=AXES)


@pytest.mark.sweep
def test_a_block_mask_alone_keeps_the_attention_kernel():
    documents = torch.tensor([0, 0, 1, 1, 1, 2])
    mask = create_block_mask(lambda b, h, i, j: (i > j) & (documents[i] == documents[j]), None, None, 6, 6, "cpu")

    def attend(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, scale=0.3)

    program = assert_matches(attend, heads(2, 6, 6), heads(1, 6, 6), dynamic=[(0,)] * 3)
    assert "attention" in op_kinds(program) and "softmax" not in op_kinds(program)


@pytest.mark.sweep
def test_a_block_mask_that_forward_builds_takes_any_length():
    documents = torch.randint(3, (3, 140))

    def attend(q, k, v):
        def mask_mod(batch, head, row, column):
            return (row >= column) & (documents[batch, row] == documents[batch, column])

        mask = create_block_mask(mask_mod, q.shape[0], None, q.shape[2], k.shape[2], device="cpu")
        return flex_attention(q, k, v, block_mask=mask)

    trials = [heads(batch, n, n) for batch, n in ((2, 5), (1, 1), (3, 140))]
    assert_matches(attend, *trials, dynamic=AXES)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.float64, 1e-12)])
def test_scores_are_modified_in_at_least_float32(dtype, tolerance):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: (score + 4096 + j) - 4096)

    assert_matches(attend, heads(2, 3, 5, dtype=dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.sweep
def test_a_function_that_cannot_be_batched_is_refused_with_its_line():
    table = torch.randn(4, 3)

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + table[h].sort().values[0])

    with pytest.raises(ConversionError, match=r"aten.sort.* at .*test_flex_attention.py:\d+.*compute a table outside"):
        convert(attend, heads(1, 3, 3))
