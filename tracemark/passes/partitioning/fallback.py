"""Sends the ops that a target cannot run to fallback parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tracemark.debuginfo.locations import Refusal
from tracemark.errors import ConversionError
from tracemark.ir import Builder, EntryPoint, Graph, Module, Op, Output, Rewriter, Value
from tracemark.ir.attributes import symbols_in
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.passes.manager import PassManager
from tracemark.passes.partitioning.flow import ALWAYS_COPIED, Flow, sizes_read, values_read
from tracemark.passes.partitioning.schedule import schedule
from tracemark.passes.partitioning.tags import Strategy, Tag, Tags
from tracemark.passes.partitioning.weights import StoredWeights
from tracemark.passes.pipeline import lowering_passes
from tracemark.passes.target import Target

_NOTE = "fallback"


@dataclass(frozen=True)
class Fallback(Strategy):
    target: Target
    objection: Callable[[Op], str | None] | None = None
    """Why an op is ruled out whatever the target says. It is asked before and after decomposition."""
    min_ops: int = 1

    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        weights = StoredWeights(module)
        tags: Tags = {}
        for entry in module.entry_points.values():
            if not fallback_reasons(entry) and (
                self.objection or self._lower(replace(entry, graph=entry.graph.clone()))
            ):
                ops = [op for op in entry.graph if not weights.is_folded(op) and self._falls_back(op, rewriter)]
                ops += self._stranded(entry.graph, ops, rewriter)
                tags |= dict.fromkeys(ops, Tag(f"{entry.name}_fallback"))
        return tags

    def _falls_back(self, op: Op, rewriter: Rewriter) -> bool:
        """Notes the reason on the innermost ops at fault."""
        if [inner for region in op.regions for inner in region if self._falls_back(inner, rewriter)]:
            return True
        reason = None if op.kind in ALWAYS_COPIED else next(self._objections(op), None)
        if reason:
            note_fallback(rewriter, op, reason)
        return bool(reason)

    def _objections(self, op: Op) -> Iterator[str]:
        yield from self._ruled_out(op)
        alone = _alone(op)
        yield from self._lower(alone)
        for lowered in alone.graph.walk():
            yield from (f"it needs {lowered.kind}: {reason}" for reason in self._ruled_out(lowered))

    def _lower(self, entry: EntryPoint) -> list[str]:
        """Lowers it in place, and returns the target's reasons for refusing it."""
        try:
            PassManager().run(Module({entry.name: entry}), lowering_passes(self.target))
        except ConversionError as error:
            return [refusal.reason for refusal in error.refusals]
        return []

    def _ruled_out(self, op: Op) -> list[str]:
        reason = self.objection(op) if self.objection and op.kind not in ALWAYS_COPIED else None
        return [reason] if reason else []

    def _stranded(self, graph: Graph, fallen: list[Op], rewriter: Rewriter) -> list[Op]:
        """The ops that the target could run, but that are too few for a part, or only serve checks."""
        flow = Flow(graph)
        runs = [ops for tag, ops in schedule(flow, dict.fromkeys(fallen, Tag(_NOTE))) if fallen and not tag.name]
        few = [op for ops in runs if len(ops) < self.min_ops for op in ops]
        for op in few:
            note_fallback(rewriter, op, f"its part would have had fewer than {self.min_ops} ops")
        return [*few, *(op for ops in filter(flow.computing().isdisjoint, runs) for op in ops)]


def note_fallback(rewriter: Rewriter, op: Op, reason: str) -> None:
    """Mark the op, and so its part, as one for the fallback runtime."""
    rewriter.note(op, **{_NOTE: reason})


def fallback_reasons(part: EntryPoint) -> list[Refusal]:
    """Why the part is a fallback, op by op. For any other part, nothing."""
    notes = ((op, dict(op.notes).get(_NOTE)) for op in part.graph.walk())
    return [Refusal(op.origins[-1], reason) for op, reason in notes if reason]


def _alone(op: Op) -> EntryPoint:
    """A graph of that one op, which is handed all its sizes."""
    graph, read = Graph(), values_read(op)
    b = Builder(graph, op.origins)

    def argument(like: Value | None = None) -> Value:
        return graph.add_argument(like.type if like else INDEX_SCALAR, f"input_{len(graph.arguments)}")

    for size in sorted(sizes_read(op).union(*(symbols_in(value.type) for value in read)), key=str):
        b.bind_size(argument(), binds=(size.dim,))
    twin = op.clone({value: b.constant(value.constant) if value.constant else argument(value) for value in read})
    graph.insert(twin)
    graph.set_results(twin.results)
    return EntryPoint("alone", graph, [Output(f"output_{n}", op.origins[-1]) for n in range(len(twin.results))])
