"""A small language model, written by hand, for `make demo` and `tracemark convert examples/tiny_decoder.py:build`."""

import math

import torch
from torch import nn
from torch.export import Dim


def rms_norm(x, weight):
    mean_square = x.pow(2).mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(mean_square + 1e-6))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width)

    def forward(self, x, future):
        packed = self.qkv(rms_norm(x, self.gain)).unflatten(-1, (3, self.heads, -1))
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        mixed = self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + 0.5 * mixed * (1 + torch.erf(mixed / math.sqrt(2)))


class TinyDecoder(nn.Module):
    def __init__(self, vocabulary=256, width=32):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.block = Block(width, heads=4)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1])
        x = self.block(self.embedding(tokens), positions > positions[:, None])
        return {"logits": nn.functional.linear(x, self.embedding.weight)}


def build():
    """The module, example inputs, and which of their sizes may vary."""
    torch.manual_seed(0)
    sizes = {"tokens": {0: Dim("batch"), 1: Dim("length", max=128)}}
    return TinyDecoder().eval(), (torch.randint(256, (2, 8)),), sizes
