"""Converts models from source text, for tests that edit, move or remove the file."""

import runpy
from pathlib import Path

import pytest
import torch

import tracemark


def convert_source(folder, text, **names):
    """Writes `folder`/net.py, whose `Net` takes one float32[batch, 4], and gives the module and its program."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "net.py").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        torch.manual_seed(0)
        module = runpy.run_path(str(Path(folder, "net.py")))["Net"]().requires_grad_(False)
        return module, convert_net(module, **names)


def convert_net(module, **names):
    exported = tracemark.export(module, (torch.ones(3, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    return tracemark.Converter().add_exported_program(exported, **names).convert()


def line_of(text, fragment):
    return next(number for number, line in enumerate(text.splitlines(), 1) if fragment in line)


LAYERED = """import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        y = self.fc(x).relu()
        return x - y * 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Block() for _ in range(3)))
        self.head = nn.Linear(4, 600, bias=False)

    def forward(self, x):
        x = self.layers(x)
        a = x.sin()
        b = x.cos()
        return self.head(a / b).softmax(1)
"""
