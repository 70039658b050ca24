"""The ranges of sizes that are read from data, less what they owe to tracing.

Tracing takes a batch to be at least 2. So a model that checks `count >= batch` is exported with a second assertion,
`count >= 2`, which a batch of 1 need not meet. The model's own is the one that counts.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tracemark.converter.exported_graphs import graphs_of
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND, exported_range


class DataRanges:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._widened: set[sympy.Expr] = set()
        self.waived: set[Node] = set()
        """The assertions of bounds that hold only because no input size is 1."""

        relations = _asserted_inequalities(program)
        inputs = [symbol for symbol in program.range_constraints if symbol.is_Symbol and symbol.name.startswith("s")]
        traced = {symbol: int(max(exported_range(program, symbol)[0], 0)) for symbol in inputs}
        smaller = {symbol: 1 if lowest == TRACING_LOWER_BOUND else lowest for symbol, lowest in traced.items()}
        for node, bound in relations.items():
            size, lowest = bound.args
            if bound.rel_op != ">=" or not lowest.is_Integer or lowest < 1:
                continue
            if size.free_symbols <= set(inputs):
                # A size that is checked to equal one of the inputs' is spelled as that.
                is_inherited = _changes(bound, traced, smaller, to=False)
            else:
                is_inherited = size.is_Symbol and _follows(size, lowest, list(relations.values()), traced, smaller)
                if is_inherited:
                    traced[size], smaller[size] = lowest, lowest - 1
            if is_inherited:
                self.waived.add(node)
                self._widened.add(size)

    def of(self, size: sympy.Expr) -> tuple[float, float]:
        lower, upper = exported_range(self._program, size)
        return min(lower, 0) if size in self._widened else lower, upper


def _asserted_inequalities(program: ExportedProgram) -> dict[Node, Any]:
    found = {}
    for graph in graphs_of(program):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            truth = node.args[0].meta.get("val") if isinstance(node.args[0], Node) else None
            if isinstance(truth, torch.SymBool) and getattr(truth.node.expr, "rel_op", "") in ("<", "<=", ">", ">="):
                found[node] = truth.node.expr
    return found


def _follows(
    size: sympy.Expr, lowest: int, relations: Sequence[Any], traced: Mapping[Any, int], smaller: Mapping[Any, int]
) -> bool:
    """Whether a relation rules out the value below `lowest` at the traced sizes, and allows it at the smaller ones."""
    below = {size: lowest - 1}
    return any(
        _changes(relation, {**traced, **below}, {**smaller, **below}, to=True)
        for relation in relations
        if size in relation.free_symbols
    )


def _changes(relation: Any, before: Mapping[Any, int], after: Mapping[Any, int], *, to: bool) -> bool:
    with suppress(ZeroDivisionError):
        return bool(relation.subs(before) == (not to) and relation.subs(after) == to)
    return False
