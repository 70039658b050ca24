"""Runs passes on IR text, and checks that they keep its results."""

import difflib
import re
import zlib

import numpy as np
import pytest
import torch

from tracemark.ir import dims, interpreter
from tracemark.ir.text import parse_module, print_module
from tracemark.passes.manager import PassManager

_WEIGHT = re.compile(r"""\bweight\((\w+)\[([\d, ]+)\], ["'](.+?)["']\)""")


def random_inputs(graph, size=3):
    """Make a tensor for each argument of the graph, with every named size set to `size`."""

    def tensor(type):
        shape = [dims.substitute(dim, dict.fromkeys(dims.symbols(dim), size)) for dim in type.shape]
        if type.dtype.is_complex:
            return torch.randn(shape, dtype=type.dtype)
        return (torch.randn(shape) if type.dtype.is_floating_point else torch.randint(2, shape)).to(type.dtype)

    return [tensor(argument.type) for argument in graph.arguments]


def parsed(text):
    """Parse IR, making up data for each `weight(type, label)`. The data is positive, so it can serve as a variance."""
    weights = {}
    for dtype, shape, label in _WEIGHT.findall(text):
        generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
        data = torch.rand([int(size) for size in shape.split(",")], generator=generator) + 0.5
        weights[label] = data.to(getattr(torch, dtype))
    return parse_module(text, weights)


def transformed(text, *passes):
    """Return the module after the passes, having checked on random inputs that its results did not change."""
    module = parsed(text)
    inputs = [random_inputs(graph) for graph in module.graphs()]
    before = list(map(interpreter.run, module.graphs(), inputs))
    PassManager().run(module, passes)
    for graph, given, wanted in zip(module.graphs(), inputs, before, strict=True):
        given = [_in_dtype(tensor, argument.dtype) for tensor, argument in zip(given, graph.arguments, strict=True)]
        for expected, actual in zip(wanted, interpreter.run(graph, given), strict=True):
            actual, expected = _in_dtype(actual, torch.float64), _in_dtype(expected, torch.float64)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return module


def _in_dtype(tensor, dtype):
    """Convert a tensor as the passes that change a signature do: a complex number becomes a pair of real ones."""
    return (torch.view_as_real(tensor) if tensor.is_complex() and not dtype.is_complex else tensor).to(dtype)


def assert_becomes(before, passes, after):
    """Check that the passes turn one text into the other. Origins and the names of values are not compared."""
    actual = print_module(transformed(before, *passes), origins=False)
    expected = print_module(parsed(after), origins=False)
    if actual != expected:
        diff = difflib.unified_diff(expected.splitlines(), actual.splitlines(), "expected", "actual", lineterm="")
        pytest.fail("\n".join([*diff, "", "The passes gave:", actual]), pytrace=False)


def kinds(module):
    return [op.kind for op in module.walk() if op.kind != "constant"]


def origin_names(op):
    """Return the names of an op's origins. A parsed op's origin is named after the variable that it assigns."""
    return {origin.fx_node for origin in op.origins}
