from dataclasses import replace

import pytest
import torch

from tracemark.debuginfo.locations import SourceLocation
from tracemark.errors import IRError
from tracemark.ir import Builder, Symbol, TensorType
from tracemark.ir.text import parse_module
from tracemark.passes.manager import Pass, PassManager

TEXT = """
def main(x: float32[2, 3]):
    y = relu(x)
    z = neg(y)
    return {"z": z}
"""


def lose_origins(graph):
    graph.last.lineage = ()


def fake_location(graph):
    graph.last.lineage = (replace(graph.last.origins[0], call_stack=(SourceLocation("", 0),)),)


def change_type(graph):
    graph.first.result.type = TensorType(torch.float32, (2, 4))


def read_too_early(graph):
    graph.first.set_operands([graph.last.result])


def use_unknown_size(graph):
    Builder(graph, graph.last.origins).iota(Symbol("ghost").dim)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose_origins, "no origin"),
        (fake_location, "placeholder"),
        (change_type, "its results are typed"),
        (read_too_early, "before it is defined"),
        (use_unknown_size, "size ghost"),
    ],
)
def test_a_faulty_pass_is_named(damage, message):
    def run(module, rewriter):
        damage(module.graphs()[0])
        rewriter.changed = True

    with pytest.raises(IRError, match=f"the pass faulty .*{message}"):
        PassManager().run(parse_module(TEXT), [Pass("faulty", run)])


def test_an_op_cannot_be_built_without_an_origin():
    graph = parse_module(TEXT).graphs()[0]
    with pytest.raises(IRError, match="without an origin"):
        Builder(graph).relu(graph.arguments[0])
