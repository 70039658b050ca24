"""Merges ops that compute the same thing, equal constants included."""

from collections.abc import Hashable

from tracemark.ir import Graph, Module, Op, Rewriter
from tracemark.ir.attributes import key_of


def merge_common_subexpressions(module: Module, rewriter: Rewriter) -> None:
    for graph in module.graphs():
        _merge(graph, rewriter, {})


def _merge(graph: Graph, rewriter: Rewriter, seen: dict[Hashable, Op]) -> None:
    outer_count = len(seen)
    for op in graph:
        for region in op.regions:
            _merge(region, rewriter, seen)
        if op.definition.is_pure and not op.regions:
            first = seen.setdefault((op.kind, op.operands, key_of(op.attributes)), op)
            if first is not op:
                rewriter.merge(op, first)
    # A region's ops cannot be read from outside it.
    while len(seen) > outer_count:
        seen.popitem()
