"""A small encoder that hides its padding, and pools its tokens, in any of the ways that people write."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.parity import convert

LOWEST = torch.finfo(torch.float32).min
WIDTH, WORDS, LONGEST = 16, 40, 400


def causal(mask):
    return torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool).tril()


def by_hand(hide):
    def attend(q, k, v, mask):
        return hide(q @ k.mT / 3, mask[:, None, None]).softmax(-1) @ v

    return attend


def by_kernel(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())


def first(h, mask):
    return h[:, 0]


def mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, h, mask):
        q, k, v = (one(h).unflatten(2, (2, -1)).transpose(1, 2) for one in (self.q, self.k, self.v))
        return self.norm(h + F.gelu(self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))))


class Encoder(nn.Module):
    def __init__(self, attend=by_kernel, pool=first):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.layers, self.pool = nn.ModuleList([Layer(attend), Layer(attend)]), pool

    def forward(self, tokens, mask):
        h = tokens if tokens.is_floating_point() else self.words(tokens)
        h = h + self.positions[: h.shape[1]]
        for layer in self.layers:
            h = layer(h, mask)
        return self.pool(h, mask)


def padded_batch(*lengths):
    """Token ids, with 0 in the padding, and their mask."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(2, WORDS, mask.shape) * mask, mask


def awkward_batch():
    """Rows of many lengths, and then one with padding on the left, one with a hole, and one that is all padding."""
    tokens, mask = padded_batch(LONGEST, 1, 2, 9, 150, 300, 20, 20, 0)
    mask[-3], mask[-2, 5] = mask[-3].flip(0), 0
    return tokens, mask


def converted(model, example=None):
    example = example or padded_batch(7, 4, 5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the converted model does not take every size")
        return convert(model.eval(), example, [(0, 1)] * len(example))
