import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.padded_models import (
    LOWEST,
    WIDTH,
    WORDS,
    Encoder,
    awkward_batch,
    by_hand,
    by_kernel,
    causal,
    converted,
    first,
    mean,
    padded_batch,
)
from tests.helpers.parity import arrays, assert_same
from tracemark.debugging import inspect
from tracemark.ir import interpreter

SCORE = torch.randn(WIDTH, 1)


def unfused(q, k, v, mask):
    weights = (q @ k.mT).masked_fill(mask[:, None, None] == 0, -torch.inf).softmax(-1)
    return weights.square() @ v


def and_causal(q, k, v, mask):
    return (q @ k.mT).masked_fill(~(causal(mask) & mask[:, None, None].bool()), -torch.inf).softmax(-1) @ v


def both_ways(fill):
    return by_hand(lambda scores, mask: scores.masked_fill(mask * mask.mT == 0, fill))


def by_scores(h, mask):
    return (h * (h @ SCORE).masked_fill(mask[..., None] == 0, -1e9).softmax(1)).sum(1)


def last_by_weights(h, mask):
    return (h * (mask * (mask.cumsum(1) == mask.sum(1, keepdim=True)))[..., None]).sum(1)


def standardised(h, mask):
    centred = h - h.mean(-1, keepdim=True)
    return mean(centred / (centred.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6), mask)


HIDDEN = {
    "a bool mask": (by_kernel, first),
    "minus infinity": (by_hand(lambda scores, mask: scores.masked_fill(mask == 0, -torch.inf)), first),
    "minus a billion": (by_hand(lambda scores, mask: scores.masked_fill(mask == 0, -1e9)), first),
    "a bias of the lowest float": (by_hand(lambda scores, mask: scores + (1.0 - mask) * LOWEST), first),
    "a mask of queries and keys": (both_ways(LOWEST), first),
    "an attention that is not fused": (unfused, first),
    "a causal mask too": (and_causal, mean),
    "a causal kernel alone": (lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True), mean),
    "a masked mean": (by_kernel, mean),
    "a mean as a product": (by_kernel, lambda h, mask: mask[:, None].float() @ h),
    "a masked maximum": (by_kernel, lambda h, mask: h.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)),
    "pooling by scores": (by_kernel, by_scores),
    "the last token": (by_kernel, lambda h, mask: h[torch.arange(h.shape[0]), mask.sum(1) - 1]),
    "the last token by weights": (by_kernel, last_by_weights),
    "a slice of the first token": (by_kernel, lambda h, mask: h[:, :1]),
    "a norm by hand": (by_kernel, standardised),
}

REACHING = {
    "padded positions in the output": (by_kernel, lambda h, mask: h),
    "zeros at padded positions of the output": (by_kernel, lambda h, mask: h * mask[..., None]),
    "no mask": (by_hand(lambda scores, mask: scores), mean),
    "a weak bias": (by_hand(lambda scores, mask: scores - (1.0 - mask) * 100), first),
    "a mask of the queries alone": (by_hand(lambda scores, mask: scores.masked_fill(mask.mT == 0, LOWEST)), first),
    "a mask after the softmax": (lambda q, k, v, mask: ((q @ k.mT).softmax(-1) * mask[:, None, None]) @ v, first),
    "a NaN from queries that see nothing": (both_ways(-torch.inf), first),
    "a NaN from dividing by the mask": (by_kernel, lambda h, mask: mean(h / mask[..., None], mask)),
    "a plain mean": (by_kernel, lambda h, mask: h.mean(1)),
    "a mean that counts the padding": (by_kernel, lambda h, mask: (h * mask[..., None]).mean(1)),
    "a maximum with zeros": (by_kernel, lambda h, mask: (h * mask[..., None]).amax(1)),
    "the last position": (by_kernel, lambda h, mask: h[:, -1]),
    "the second position": (by_kernel, lambda h, mask: h[:, 1]),
    "the position after the last token": (by_kernel, lambda h, mask: h[torch.arange(h.shape[0]), mask.sum(1)]),
    "the padded length": (by_kernel, lambda h, mask: h[:, 0] / h.shape[1]),
    "a count of the padding": (by_kernel, lambda h, mask: h[:, 0] + (1 - mask).sum(1, keepdim=True)),
    "positions counted from the end": (by_kernel, lambda h, mask: mean(h * mask.flip(1).cumsum(1)[..., None], mask)),
    "a convolution": (by_kernel, lambda h, mask: mean(F.avg_pool1d(h.mT, 3, 1, 1).mT, mask)),
}


class TorchEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 32) for _ in range(2))

    def forward(self, tokens, is_padding=None):
        h = self.words(tokens).transpose(0, 1)
        for layer in self.layers:
            h = layer(h, src_key_padding_mask=tokens == 1 if is_padding is None else is_padding)
        return h[0]


def assert_rows_match_without_padding(model, entry, inputs):
    """Each row that the proof covers gives, alone and at its own length, what eager gives for it in the batch."""
    padding = entry.rows.padding
    with torch.no_grad():
        want = model(*inputs)
    lengths = padding.lengths(inputs[entry.input_names.index(padding.mask)].numpy())
    assert np.count_nonzero(lengths) >= 6
    for row in np.flatnonzero(lengths):
        got = interpreter.run(entry.graph, [one[row : row + 1, : lengths[row]] for one in inputs])
        assert_same(arrays(got), arrays(want[row : row + 1]), atol=1e-4)


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_padding_is_proved_and_can_be_left_out(name):
    entry = converted(model := Encoder(*HIDDEN[name]))._module.entry_points["main"]
    assert_rows_match_without_padding(model, entry, awkward_batch())


@pytest.mark.parametrize("name", REACHING)
def test_padding_that_may_reach_an_output_is_not_proved(name):
    rows = converted(Encoder(*REACHING[name]))._module.entry_points["main"].rows
    assert rows is not None and rows.padding is None


def test_a_mask_that_is_true_at_padding():
    (tokens, mask), model = awkward_batch(), TorchEncoder()
    entry = converted(model, (tokens[:3, :5], mask[:3, :5] == 0))._module.entry_points["main"]
    assert (entry.rows.padding.mask, entry.rows.padding.marker) == ("is_padding", 1)
    assert_rows_match_without_padding(model, entry, (tokens, mask == 0))


def test_a_mask_that_is_made_from_the_token_ids():
    (tokens, mask), model = awkward_batch(), TorchEncoder()
    entry = converted(model, padded_batch(7, 4, 5)[:1])._module.entry_points["main"]
    assert (entry.rows.padding.mask, entry.rows.padding.marker, entry.rows.padding.real) == ("tokens", 1, None)
    assert_rows_match_without_padding(model, entry, (tokens.masked_fill(mask == 0, 1),))


@pytest.mark.parametrize(
    ("pool", "said"),
    [
        (mean, "padding is skipped where mask ends in 0"),
        (lambda h, mask: h.mean(1).tanh(), r"padding may reach an output at \S*test_padding.py:\S+ \(aten.mean"),
        (lambda h, mask: h.tanh(), r"padding may reach an output at \S*test_padding.py:\S+ \(aten.tanh"),
    ],
)
def test_inspect_says_that_padding_is_skipped_or_names_what_lets_it_in(tmp_path, pool, said):
    converted(Encoder(pool=pool)).save_asset(tmp_path / "m.tmk")
    assert re.search(f"rows +are independent along .*\n +{said}", str(inspect(tmp_path / "m.tmk")))


def test_inspect_names_a_mask_that_is_too_weak(tmp_path):
    converted(Encoder(by_hand(lambda scores, mask: scores - (1 - mask) * 1e4))).save_asset(tmp_path / "m.tmk")
    assert re.search(r"padding may reach an output at \S*padded_models.py", str(inspect(tmp_path / "m.tmk")))


def test_the_cost_of_a_call_does_not_depend_on_how_the_sizes_are_named():
    def indexed(q, k, v, mask):
        return by_kernel(q, k, v, mask[torch.arange(q.shape[0])])

    one, two = (converted(Encoder(attend))._module.entry_points["main"].rows for attend in (by_kernel, indexed))
    assert len(two.sizes) == 2 and two.call_cost == pytest.approx(one.call_cost, rel=0.2)


def test_a_check_that_reads_the_padding_is_kept():
    def pool(h, mask):
        torch._assert_async(mask.bool().all())
        return h[:, 0]

    assert converted(Encoder(pool=pool), padded_batch(4, 4, 4))._module.entry_points["main"].rows.padding is None
