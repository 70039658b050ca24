import pytest
import torch

from tests.helpers.ir import kinds, origin_names
from tracemark.errors import IRError
from tracemark.ir import Rewriter, Rules, TensorType, Value
from tracemark.ir.graph import User
from tracemark.ir.text import parse_module
from tracemark.passes import layout

TEXT = """
def main(x: float32[2, 3]):
    shared = exp(x)
    inner = neg(shared)
    outer = abs(inner)
    return {"outer": outer, "shared": shared}
"""


def apply(rule):
    module, rules = parse_module(TEXT), Rules()
    rules.on("abs")(rule)
    Rewriter("test").apply(rules, module.graphs()[0])
    return module


def test_new_ops_inherit_from_all_that_they_replace():
    def square_and_root(b, op):
        x = op.operands[0].op.operands[0]
        return b.sqrt(b.mul(x, x))

    untouched, *new = apply(square_and_root).graphs()[0]
    assert (origin_names(untouched), untouched.passes) == ({"shared"}, ())
    assert [(op.kind, origin_names(op), op.passes) for op in new] == [
        (kind, {"inner", "outer"}, ("test",)) for kind in ("mul", "sqrt")
    ]


def test_a_rule_that_declines_leaves_nothing_behind():
    def hesitate(b, op):
        b.sin(b.cos(op.operands[0]))

    assert kinds(apply(hesitate)) == ["exp", "neg", "abs"]


def test_a_replacement_must_keep_the_type():
    with pytest.raises(IRError, match="replaced abs"):
        apply(lambda b, op: b.flatten(op.operands[0]))


def test_rules_that_never_settle_are_stopped():
    with pytest.raises(IRError, match="undo each other"):
        apply(lambda b, op: b.abs(op.operands[0]))


def test_a_broadcast_that_sinks_leaves_each_op_its_own_origin():
    module = parse_module("""
def main(x: float32[1, 3]):
    wide = expand(x, shape=(4, 3))
    first = sin(wide)
    second = cos(first)
    return {"y": second}
""")
    Rewriter("test").apply(layout.RULES, module.graphs()[0])
    assert [(op.kind, origin_names(op)) for op in module.graphs()[0]] == [
        ("sin", {"first"}),
        ("cos", {"second"}),
        ("expand", {"wide", "first", "second"}),
    ]


def test_replacements_apply_in_the_order_they_were_made():
    a, b, c = (Value(TensorType(torch.float32, ())) for _ in range(3))
    user = User([a, b, a])
    a.redirect_users(c)
    b.redirect_users(a)
    c.redirect_users(b)
    assert user.operands == (b, a, b)
    assert [list(value.users) for value in (a, b, c)] == [[user], [user], []]


def test_an_op_absorbs_thousands_of_others_in_order():
    names = [f"y{number}" for number in range(2000)]
    body = "".join(f"    {name} = exp(x)\n" for name in names)
    (graph,) = parse_module(f"def main(x: float32[2]):\n{body}    return {{'y': {names[-1]}}}").graphs()
    survivor, *duplicates = graph
    for duplicate in duplicates:
        Rewriter("test").merge(duplicate, survivor)
    assert graph.results == survivor.results
    assert [origin.fx_node for origin in survivor.origins] == names
