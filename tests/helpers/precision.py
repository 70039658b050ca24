"""A small language model with the usual traps for low precision, and ways to run what it becomes."""

import warnings
from functools import cache

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import tracemark
from tests.helpers.parity import export
from tracemark.debugging import read_debug_infos
from tracemark.ir import interpreter
from tracemark.passes.precision.simulation import Simulation
from tracemark.runtime import Model


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-9))


class Language(nn.Module):
    """Its embeddings square to more than fp16 holds, and its mask's fill is too large for fp16 and for bf16."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.norm, self.last_norm = nn.Embedding(96, width), Norm(width), Norm(width)
        self.query, self.up, self.down = nn.Linear(width, width), nn.Linear(width, 128), nn.Linear(128, width)

    def forward(self, ids, mask):
        x = self.embedding(ids) * 300
        normal = self.norm(x)[:, None]
        bias = (1.0 - mask[:, None, None].float()) * torch.finfo(torch.float32).min
        x = x + 100 * nn.functional.scaled_dot_product_attention(self.query(normal), normal, normal, bias)[:, 0]
        x = self.last_norm(x)
        return nn.functional.linear(x + self.down(nn.functional.gelu(self.up(x))), self.embedding.weight)


def tokens(batch, length):
    """The last of several rows is masked whole."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 :], mask[2:] = 0, 0
    return torch.randint(96, (batch, length)), mask


@cache
def language():
    torch.manual_seed(0)
    module = Language().eval().requires_grad_(False)
    return module, export(module, tokens(2, 8), [(0, 1), (0, 1)])


def at(precision, exported=None):
    return tracemark.Converter().add_exported_program(exported or language()[1]).convert(precision=precision)


def simulated(program, *inputs):
    return interpreter.run(program._module.entry_points["main"].graph, inputs, Simulation())[0]


def on_runtime(path, *inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tracemark.TracemarkWarning)
        return torch.tensor(next(iter(Model.open(path, threads=1).run(*inputs).values())).astype(np.float32))


def on_reference(path, *inputs):
    """Unlike ONNX Runtime on a CPU, it computes each node in the node's own dtype."""
    evaluator = ReferenceEvaluator(onnx.load(path))
    given = dict(zip(evaluator.input_names, (one.numpy() for one in inputs), strict=True))
    with np.errstate(all="ignore"):
        return torch.tensor(evaluator.run(None, given)[0].astype(np.float32))


def relative_error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


def precisions(path, kind):
    """Of the nodes of one kind, by module."""
    nodes = (op for record in read_debug_infos(path) for op in record.operations if op.kind == kind)
    return {op.origins[-1].module_path: op.metadata("precision") for op in nodes}


def weight_bytes(path):
    return sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)
