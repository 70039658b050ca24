"""Defines what a strategy works with: the dependencies between a graph's ops, and the tags that it gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tracemark.ir import Graph, Module, Op, Rewriter, Symbol, Value
from tracemark.ir.matching import REARRANGING

ALWAYS_COPIED = ("constant", "bind_size")
_CHEAP = (*REARRANGING, "concat", "range", "size")


@dataclass(frozen=True, slots=True)
class Tag:
    """A label for ops. Those of a graph with one tag become one part, or several where one would make a cycle."""

    name: str = ""
    """The part's name. Without one, the part is numbered after the graph that it is cut from."""
    number: int = 0
    """A number that keeps tags of one name apart."""
    shared: bool = False
    """Whether the parts that different graphs get from this tag are to become one."""


Tags: TypeAlias = dict[Op, Tag]


class Strategy(ABC):
    """A way to choose parts. Users hold strategies, and only the partitioning pass calls them."""

    @abstractmethod
    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        """Tag ops outside regions. One that is left out gets `Tag()`, or is copied if `Flow.copied` has it."""


class Flow:
    """The dependencies between a graph's ops. An op with regions counts as one op, which reads all they capture."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.binders: dict[Symbol, Op] = {}
        self.sources: dict[Op, list[Op]] = {}
        """The ops whose results or sizes each op reads, in the graph's order."""
        self.copied: set[Op] = set()
        """Weights, work on weights, and cheap work on sizes. Each part that reads one gets its own."""
        for op in graph:
            sizes = sorted(sizes_read(op) & self.binders.keys(), key=str) if self.binders else []
            self.sources[op] = [
                *(value.op for value in values_read(op) if value.op),
                *map(self.binders.__getitem__, sizes),
            ]
            self.binders.update(dict.fromkeys(op.binds, op))
            if op.kind in ALWAYS_COPIED or self._is_cheap_to_repeat(op):
                self.copied.add(op)
        self.placed = [op for op in self.sources if op not in self.copied]

    def _is_cheap_to_repeat(self, op: Op) -> bool:
        if not all(operand.op in self.copied for operand in op.operands):
            return False
        # An op without results, which is there for its effect, is among these.
        if all(list(result.users) == [self.graph.end] for result in op.results) or op.regions:
            return False
        is_constant = op.definition.is_pure and all(one.type.is_static for one in (*op.operands, *op.results))
        return is_constant or op.definition.elementwise or op.kind in _CHEAP

    def upstream(self, ops: Iterable[Op], within: Callable[[Op], bool] = lambda op: True) -> list[Op]:
        """Return the ops and all that they depend on through ops `within`, in the graph's order."""
        found = set(ops)
        for op in reversed(self.sources):
            if op in found:
                found.update(filter(within, self.sources[op]))
        return [op for op in self.sources if op in found]

    def computing(self) -> set[Op]:
        """Return the ops that the results depend on. The others only serve checks."""
        return set(self.upstream(result.op for result in self.graph.results if result.op))

    def sources_among(self, ops: Collection[Op]) -> dict[Op, set[Op]]:
        """Return, for each of the ops, the nearest of them that it depends on, looking through all others."""
        nearest: dict[Op, set[Op]] = {}
        for op, sources in self.sources.items():
            nearest[op] = {found for one in sources for found in ([one] if one in ops else nearest[one])}
        return {op: found for op, found in nearest.items() if op in ops}


def with_inner_ops(op: Op) -> list[Op]:
    return [op, *(inner for region in op.regions for inner in region.walk())]


def values_read(op: Op) -> list[Value]:
    """Return the op's operands, and what its regions read from around it."""
    ops = with_inner_ops(op)
    inside = {result for one in ops for result in one.results}
    inside.update(argument for one in ops for region in one.regions for argument in region.arguments)
    return [value for value in dict.fromkeys(op.reads()) if value not in inside]


def sizes_read(op: Op) -> set[Symbol]:
    ops = with_inner_ops(op)
    return {size for one in ops for size in one.needed_sizes()}.difference(*(one.binds for one in ops))
