"""Small models to serve, and requests for them."""

import numpy as np
import torch
import tritonclient.http as triton
from torch import nn
from torch.export import Dim
from tritonclient.utils import np_to_triton_dtype

import tracemark

WORDS = 50
FREE = Dim.DYNAMIC


class Lookup(nn.Module):
    """Word 7 gives `width` times the number 7 * scale. A word from WORDS on makes it fail."""

    def __init__(self, scale=1.0, width=4, words=WORDS):
        super().__init__()
        self.table = nn.Embedding.from_pretrained((torch.arange(words)[:, None] * scale).repeat(1, width).float())

    def forward(self, ids):
        vectors = self.table(ids)  # The line that fails.
        return {"vectors": vectors, "total": vectors[..., 0].sum(1)}


FAILING_LINE = Lookup.forward.__code__.co_firstlineno + 1


class Counter(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.table = Lookup(scale, 1).table
        self.register_buffer("total", torch.zeros(1))

    def forward(self, ids):
        self.total += self.table(ids).sum()
        return {"sum": self.total.clone()}


def converted(module, *example, **options):
    example = example or (torch.zeros(2, 3, dtype=torch.long),)
    options = {"dynamic_shapes": ({0: "batch", 1: "length"},)} | options
    return tracemark.Converter().add_pytorch_module(module.eval(), example, **options).convert()


def request(ids, **parameters):
    """The JSON of a request for one of the models above."""
    ids = np.array(ids)
    tensor = {"name": "ids", "datatype": "INT64", "shape": ids.shape, "data": ids.tolist()}
    return {"inputs": [tensor], "parameters": parameters}


def values(reply, name):
    assert reply.status == 200, reply.body
    return next(one["data"] for one in reply.json["outputs"] if one["name"] == name)


def triton_inputs(binary=True, **arrays):
    made = {name: triton.InferInput(name, one.shape, np_to_triton_dtype(one.dtype)) for name, one in arrays.items()}
    return [one.set_data_from_numpy(arrays[name], binary) for name, one in made.items()]
