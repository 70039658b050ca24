"""Models whose repositories have each thing that a configuration can say."""

from functools import cache

import torch
from torch import nn
from torch.export import Dim

from tests.helpers import denoising
from tracemark import Converter
from tracemark.partitioning import ByCut, BySharing

BATCH = {0: Dim("batch")}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, ids, weight):
        scores = self.head(self.embedding(ids).mean(1)) * weight[:, None]
        return {"scores": scores, "best": scores.argmax(1)}


class Centred(nn.Module):
    def forward(self, x, scale):
        return {"centred": (x - x.mean(0)) * scale, "total": x.sum()}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x, unused):
        return {"y": self.head(self.encoder(x).relu()), "same": x}


class Memory(nn.Module):
    """Its states' usual names sort in another order than those of their next values."""

    def __init__(self):
        super().__init__()
        self.register_buffer("h_1", torch.tensor([1.0, 2.0]))
        self.register_buffer("h_10", torch.tensor([-5.0, 7.0]))
        self.register_buffer("calls", torch.tensor(3))

    def forward(self, x):
        self.h_1.add_(x)
        self.h_10.mul_(x)
        self.calls.add_(1)
        return self.h_1 - self.h_10 * self.calls


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.memory, self.after = nn.Linear(2, 2), Memory(), nn.Linear(2, 3)

    def forward(self, x):
        return self.after(self.memory(self.before(x)))


class Appending(nn.Module):
    def forward(self, x, past):
        seen = torch.cat([past, x], 1)
        return seen.cumsum(1)[:, -1], seen


def scored(rows, length=5):
    return torch.randint(10, (rows, length)), torch.rand(rows)


def converter_of(module, *example, **options):
    return Converter().add_pytorch_module(module.eval().requires_grad_(False), example, **options)


def scorer():
    return converter_of(module := Scorer(), *scored(2), dynamic_shapes=({**BATCH, 1: Dim("length")}, BATCH)), module


def centred():
    return converter_of(module := Centred(), torch.randn(3, 4), torch.tensor(2.0), dynamic_shapes=(BATCH, {})), module


def layers():
    return converter_of(module := Layers(), torch.randn(3, 4), torch.ones(1), dynamic_shapes=(BATCH, {})), module


def memory():
    return converter_of(Memory(), torch.randn(2)), Memory()


def remembering():
    return converter_of(module := Remembering(), torch.randn(2)), module


def appending():
    shapes = {**BATCH, 1: Dim("new")}, {**BATCH, 1: Dim("old")}
    options = {"dynamic_shapes": shapes, "state_pairs": {"past": "output_1"}}
    return converter_of(module := Appending(), torch.randn(2, 3, 4), torch.randn(2, 5, 4), **options), module


def sampler():
    return denoising.converter(module := denoising.Sampler()), module


def two_heads():
    encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    heads = {"main": nn.Sequential(encoder, nn.Linear(8, 2)), "tag": nn.Sequential(encoder, nn.Linear(8, 3))}
    converter = Converter()
    for name, head in heads.items():
        converter.add_pytorch_module(head.eval(), (torch.randn(3, 4),), dynamic_shapes=(BATCH,), entrypoint_name=name)
    return converter, heads


def shared_state():
    converter, module = converter_of(module := Memory(), torch.randn(2)), module
    return converter.add_pytorch_module(module, (torch.randn(2),), entrypoint_name="again"), Memory()


CASES = {
    scorer: None,
    centred: None,
    layers: ByCut("encoder"),
    memory: None,
    remembering: ByCut("memory"),
    appending: None,
    sampler: ByCut("unet"),
    two_heads: BySharing(),
    shared_state: None,
}


@cache
def converted(case):
    """The program and its module. Copy a module with state before calling it."""
    converter, module = case()
    program = converter.convert()
    return program.partition(CASES[case]) if CASES[case] else program, module
