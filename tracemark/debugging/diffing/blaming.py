"""Leads from what a gate found wrong to the lines of the new source that are responsible."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice

from tracemark.debugging.attribution import main_origin
from tracemark.debugging.comparing.comparison import Comparison
from tracemark.debugging.dataflow import Dataflow, Node, Operand, Result
from tracemark.debugging.diffing.changes import Change, Site
from tracemark.debugging.diffing.graphs import GraphDiff
from tracemark.debugging.diffing.verdicts import Culprit
from tracemark.debugging.kernels.correspondence import SHAPE_READERS
from tracemark.debugging.profiling.charging import line_of
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import place_text
from tracemark.debuginfo.locations import Origin, Place, SourceLocation, innermost_location
from tracemark.signatures.signature import Signature

_MOST_LINES = 10
_MOST_DETAILS = 3
_MOST_OPERANDS = 32
"""The tensors that are held at once to tell harmless changes from harmful ones."""
_LEAST_SHARE = 0.05
"""A line is named for growth only if it has this much of it. Below that, times are mostly noise."""

_Stack = tuple[SourceLocation, ...]
_Line = tuple[str, int]

Cause = tuple[_Stack, str]
"""A call stack in the new source, and what is wrong there."""
Agreeing = Callable[[Sequence[tuple[Result, Result]]], Collection[Result]]
"""Takes pairs of an old result and a new one, and returns the new ones that have the old one's values."""


class Lineage:
    """The paired graphs of one entry point, through which a change is followed to its cause or to its effects."""

    def __init__(self, graphs: GraphDiff, changes: Sequence[Change], signature: Signature) -> None:
        """`changes` are those of the graphs, and `signature` is the new one."""
        self._graphs, self._changes, self._signature = graphs, changes, signature

    def interface_cause(self, change: Change) -> _Stack:
        """Return the call stack behind a change of the signature: what reads an input, or what shapes an output."""
        kind, _, name = change.name.partition(" ")
        old, new = self._graphs.old, self._graphs.new
        for condition in self._signature.conditions if kind in ("condition", "size") else ():
            is_about_it = name == condition.expression or name in re.findall(r"\w+", condition.expression)
            # A reason starts with the place that relies on the condition.
            if is_about_it and (place := Place.parse(condition.reason.partition(" ")[0])) and place.lines:
                return (SourceLocation(place.file_name, place.lines.start),)
        if kind == "size":
            name = next((spec.name for spec in self._signature.inputs if name in spec.shape), "")
        if kind == "output" and isinstance(result := new.outputs.get(name), Result):
            return _stack(self._first_retyped(result) if change.action == "changed" else result.node)
        if kind == "output" and isinstance(result := old.outputs.get(name), Result):
            return _stack(self._graphs.successors.get(result.node))
        if kind in ("input", "size"):
            return _stack(self._heir(_reader(old, name)) if change.action == "removed" else _reader(new, name))
        return ()

    def drift_causes(self, outputs: Iterable[str], comparison: Comparison | None, agreeing: Agreeing) -> list[Cause]:
        """Return the changes behind outputs that drifted.

        The comparison says which ops make an error. Each answers for itself and for the unchecked ops just before it,
        except those behind an operand that has kept its values. If no op does, all changes upstream are suspects.
        """
        upstream = _ancestry([self._graphs.new.outputs.get(name, "") for name in outputs], lambda result: True)
        nodes = {_key(node): node for node in upstream}
        checked = {(one.part, one.op_id) for one in comparison.checks} if comparison else set()
        worst_first = sorted(comparison.faults if comparison else (), key=lambda one: -one.local_error)
        faults = [
            (fault, nodes[fault.part, fault.op_id]) for fault in worst_first if (fault.part, fault.op_id) in nodes
        ]

        def cone(node: Node, cleared: Collection[Result]) -> list[Node]:
            return [node, *_ancestry(node.operands, lambda one: _key(one.node) not in checked and one not in cleared)]

        cones = (cone(node, ()) for _, node in faults)
        doubtful = (one for one in cones if len({_line(stack) for stack, _ in self._changes_at(one)}) > 1)
        cleared = agreeing(list(islice(self._operand_pairs(chain.from_iterable(doubtful)), _MOST_OPERANDS)))
        errors: dict[_Line, Cause] = {}
        changes: list[Cause] = []
        for fault, node in faults:
            found = self._changes_at(cone(node, cleared)) or [(fault.origin.call_stack, fault.details[0])]
            errors.setdefault(_line(stack := found[0][0]), (stack, f"makes an error of {fault.local_error:.2g}"))
            changes += found
        return [*errors.values(), *changes] or self._changes_at(upstream)

    def moved_lines(self) -> Iterator[tuple[_Line, _Line]]:
        """Yield a line of the old source with its place in the new, for each origin of each pair of ops."""
        for old, new in self._graphs.successors.items():
            if len(old.record.origins) == len(new.record.origins):
                yield from zip(map(line_of, old.record.origins), map(line_of, new.record.origins), strict=True)

    def _operand_pairs(self, nodes: Iterable[Node]) -> Iterator[tuple[Result, Result]]:
        for node in (node for node in nodes if node in self._graphs.predecessors):
            pairs = zip(self._graphs.predecessors[node].operands, node.operands, strict=False)
            yield from ((old, new) for old, new in pairs if isinstance(old, Result) and isinstance(new, Result))

    def _changes_at(self, nodes: Iterable[Node]) -> list[Cause]:
        """Return the changes of these nodes. Those of weights come first, since they tend to bring the others."""
        found = [(node, change) for node in nodes for change in self._changes_by_op.get(_key(node), ())]
        found.sort(key=lambda pair: pair[1].subject != "weight")
        return [(_stack(node), _described(change, _line(_stack(node)))) for node, change in found]

    @cached_property
    def _changes_by_op(self) -> Mapping[tuple[str, int], list[Change]]:
        olds, changes = {_key(node): node for node in self._graphs.old.nodes}, defaultdict(list)
        for change in self._changes:
            if holder := change.new or (change.old and self._heir(olds.get(_key(change.old)))):
                changes[_key(holder)].append(change)
        return changes

    def _heir(self, old: Node | None) -> Node | None:
        """Return the counterpart of an old node. If that is gone, return what took its place, or else its reader."""
        if old is None or old in self._graphs.successors:
            return old and self._graphs.successors[old]
        pending, seen = deque([old]), {old}
        while pending:
            if (node := pending.popleft()) in self._old_outputs:
                return self._old_outputs[node]
            for reader in self._old_readers.get(node, ()):
                if heir := self._graphs.successors.get(reader):
                    instead = (new.node for was, new in self._operand_pairs([heir]) if was.node is node)
                    return next((one for one in instead if one not in self._graphs.predecessors), heir)
                if reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
        return None

    @cached_property
    def _old_readers(self) -> Mapping[Node, list[Node]]:
        readers = defaultdict(list)
        for node in self._graphs.old.nodes:
            for operand in _results(node.operands):
                readers[operand.node].append(node)
        return readers

    @cached_property
    def _old_outputs(self) -> Mapping[Node, Node]:
        """For the node that gave each output, the one that gives it now."""
        pairs = ((old, self._graphs.new.outputs.get(name)) for name, old in self._graphs.old.outputs.items())
        return {old.node: new.node for old, new in pairs if isinstance(old, Result) and isinstance(new, Result)}

    def _first_retyped(self, result: Result) -> Node:
        """Follow a new type upstream, through ops whose types changed and added ones that only pass it on."""

        def carries(operand: Result) -> bool:
            if (old := self._graphs.predecessors.get(operand.node)) is None:
                return _type(operand) == _type(result)
            return _type(Result(old, operand.position)) != _type(operand)

        while earlier := next(filter(carries, _results(result.node.operands)), None):
            result = earlier
        return result.node


def by_line(causes: Iterable[Cause], sources: Sources) -> tuple[Culprit, ...]:
    """Gather details under their lines, in the order in which those first come."""
    lines: dict[object, tuple[_Stack, dict[str, None]]] = {}
    for stack, detail in causes:
        lines.setdefault(_line(stack) if stack else detail, (stack, {}))[1][detail] = None

    def culprit(stack: _Stack, details: Sequence[str]) -> Culprit:
        text, others = sources.line_text(*_line(stack)), len(details) - _MOST_DETAILS
        return Culprit(stack, text, "; ".join([*details[:_MOST_DETAILS], *[f"and {others} more"] * (others > 0)]))

    return tuple(culprit(stack, list(details)) for stack, details in list(lines.values())[:_MOST_LINES])


def grown_lines(
    old: Iterable[tuple[Origin | None, float]],
    new: Iterable[tuple[Origin | None, float]],
    lineages: Iterable[Lineage],
    spell: Callable[[float], str],
) -> list[Cause]:
    """Return the lines that cost more than before, most first. An old line's cost moves to where its ops now are."""
    votes = Counter(pair for lineage in lineages for pair in lineage.moved_lines())
    moved = dict(pair for pair, _ in reversed(votes.most_common()))
    before: dict[_Line, float] = defaultdict(float)
    after: dict[_Line, float] = defaultdict(float)
    stacks: dict[_Line, _Stack] = {}
    for origin, cost in old:
        before[moved.get(line_of(origin), line_of(origin))] += cost
    for origin, cost in sorted(new, key=lambda pair: -pair[1]):
        after[line_of(origin)] += cost
        stacks.setdefault(line_of(origin), origin.call_stack if origin else ())
    growth = Counter({line: after[line] - before[line] for line in after if after[line] > before[line]})
    grown = (line for line, amount in growth.most_common() if amount >= _LEAST_SHARE * growth.total())
    return [(stacks[line], f"{spell(before[line])} -> {spell(after[line])}") for line in grown]


def _key(one: Node | Site) -> tuple[str, int]:
    return one.part, one.op_id if isinstance(one, Site) else one.record.op_id


def _stack(node: Node | None) -> _Stack:
    origin = main_origin(node.record) if node else None
    return origin.call_stack if origin else ()


def _line(stack: _Stack) -> _Line:
    at = innermost_location(stack)
    return (at.file_name, at.line) if at else ("", 0)


def _described(change: Change, line: _Line) -> str:
    was = _line(change.old.call_stack) if change.old and not change.new else line
    return str(change) if was == line else f"{change}, which was at {place_text(*was)}"


def _type(result: Result) -> object:
    spec = next(iter(result.node.results[result.position :]), None)
    return spec and (spec.dtype, spec.shape)


def _results(operands: Iterable[Operand]) -> Iterator[Result]:
    return (operand for operand in operands if isinstance(operand, Result))


def _reader(flow: Dataflow, name: str) -> Node | None:
    """Return the first node that reads an input's values, or else its shape."""
    readers = [node for node in flow.nodes if name and name in node.operands]
    return min(readers, key=lambda node: node.record.kind in SHAPE_READERS, default=None)


def _ancestry(operands: Iterable[Operand], admits: Callable[[Result], bool]) -> list[Node]:
    """Return the nodes that the operands are computed from, as far as they are admitted, with the furthest first."""
    found: dict[Node, None] = {}
    pending = deque(_results(operands))
    while pending:
        if (result := pending.popleft()).node not in found and admits(result):
            found[result.node] = None
            pending += _results(result.node.operands)
    return list(reversed(found))
