"""Removes dead code, and merges ops that compute the same thing."""

from collections.abc import Hashable

from tracemark.ir import Graph, Module, Op, Rewriter, Symbol
from tracemark.ir.attributes import key_of


def remove_dead_code(module: Module, rewriter: Rewriter) -> None:
    """Remove the ops that have no effect, unless something needs their results or the sizes that they bind.

    Before:
        unread = neg(x)
        y = relu(x)
    After:
        y = relu(x)
    """
    for graph in module.graphs():
        _sweep(graph, rewriter, set() if any(op.binds for op in graph.walk()) else None)


def _sweep(graph: Graph, rewriter: Rewriter, needed_sizes: set[Symbol] | None) -> None:
    for op in reversed(list(graph)):
        if not _is_live(op, needed_sizes):
            rewriter.erase(op)
            continue
        for region in op.regions:
            _sweep(region, rewriter, needed_sizes)
        if needed_sizes is not None:
            needed_sizes |= op.needed_sizes()


def _is_live(op: Op, needed_sizes: set[Symbol] | None) -> bool:
    if any(result.users for result in op.results) or op.has_effect:
        return True
    declares_input = op.kind == "bind_size" and bool(op.operands[0].name)
    return declares_input or (needed_sizes is not None and not needed_sizes.isdisjoint(op.binds))


def merge_common_subexpressions(module: Module, rewriter: Rewriter) -> None:
    """Merge the ops that compute the same thing, equal constants included.

    Before:
        first = mul(x, 2.0)
        second = mul(x, 2.0)
        y = add(first, second)
    After:
        first = mul(x, 2.0)
        y = add(first, first)
    """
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
