"""Runs passes on IR text."""

import textwrap

import numpy as np
import torch

from tracemark.ir import dims, interpreter
from tracemark.ir.text import parse_module, print_module
from tracemark.passes.manager import PassManager


def random_inputs(graph, size=3):
    def tensor(type):
        shape = [dims.substitute(dim, dict.fromkeys(dims.symbols(dim), size)) for dim in type.shape]
        return (
            torch.randn(shape).to(type.dtype)
            if type.dtype.is_floating_point
            else torch.randint(2, shape).to(type.dtype)
        )

    return [tensor(argument.type) for argument in graph.arguments]


def transformed(text, *passes, weights=None):
    """The module after the passes, having checked that its results did not change."""
    module = parse_module(text, weights)
    inputs = [random_inputs(graph) for graph in module.graphs()]
    before = list(map(interpreter.run, module.graphs(), inputs))
    PassManager().run(module, passes)
    for want, got in zip(before, map(interpreter.run, module.graphs(), inputs), strict=True):
        for expected, actual in zip(want, got, strict=True):
            np.testing.assert_allclose(actual.double(), expected.double(), rtol=1e-4, atol=1e-5)
    return module


def assert_becomes(before, passes, after, weights=None):
    module = transformed(before, *passes, weights=weights)
    expected = parse_module(textwrap.dedent(after), weights)
    assert print_module(module, origins=False) == print_module(expected, origins=False)


def kinds(module):
    return [op.kind for graph in module.graphs() for op in graph.walk() if op.kind != "constant"]


def origin_names(op):
    """Parsed ops are named after the variable they assign."""
    return {origin.fx_node for origin in op.origins}
