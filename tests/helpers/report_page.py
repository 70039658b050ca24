"""Reads a report's page in the browser, and has a model with layers, fusions and two entry points to report on."""

import runpy

import pytest
import torch

import tracemark
from tests.helpers.sources import line_of

ATTENDING = """import torch
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection_with_quite_a_long_name = nn.Linear(64, 64)
        self.norm = nn.LayerNorm(64)

    def forward(self, x, future):
        heads = x.unflatten(-1, (2, 32)).transpose(1, 2)
        scores = heads @ heads.mT / 4
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        mixed = (weights @ heads).transpose(1, 2).flatten(2)
        hidden = self.projection_with_quite_a_long_name(mixed)
        return self.norm(x + nn.functional.gelu(hidden))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 64)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        x, future = self.table(ids), positions > positions[:, None]
        for layer in self.layers:
            x = layer(x, future)
        return x


class Fan(nn.Module):
    def forward(self, x):
        y = x.exp()
        return torch.cat([y * step for step in range(2, 14)])
"""


def convert_attending(folder, **options):
    """The entry points are "fan", where twelve ops read one, and "main"."""
    (folder / "net.py").write_text(ATTENDING)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        torch.manual_seed(0)
        classes, converter = runpy.run_path(str(folder / "net.py")), tracemark.Converter()
        converter.add_pytorch_module(classes["Fan"]().eval(), (torch.ones(3),), entrypoint_name="fan")
        ids, sizes = torch.arange(10).view(2, 5), ({0: "batch", 1: "length"},)
        return converter.add_pytorch_module(classes["Net"]().eval(), (ids,), dynamic_shapes=sizes).convert(
            check=False, **options
        )


def place_of(fragment):
    return f"net.py:{line_of(ATTENDING, fragment)}"


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def kinds(page):
    return texts(page, "#ops .kind")


def marked(page):
    return texts(page, "#source mark:not(.also)")


def selected(page):
    """The name of the selected op, or None."""
    return next(iter(texts(page, "#details h3 .faint")), None)


def numbered_line(page, number):
    return page.locator(f'#source .row:has(.figure:text-is("{number}"))')


def click_on(page, number, piece):
    """Clicks the first character of a piece of a source line."""
    code = numbered_line(page, number).locator("code")
    text, width = code.text_content(), code.bounding_box()["width"]
    code.click(position={"x": 6 + (width - 6) * (text.index(piece) + 0.7) / len(text), "y": 9})


def visit(page, address):
    """Follows a link to the same page."""
    page.goto(f"{page.url.partition('#')[0]}#{address}")
    return page


def figure(text):
    """Reads "1.50 ms" as seconds, and "2.0 kB" as bytes."""
    number, unit = text.split()
    return float(number) * {"s": 1, "ms": 1e-3, "µs": 1e-6, "B": 1, "kB": 1e3, "MB": 1e6}[unit]
