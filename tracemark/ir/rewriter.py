"""Rewrite rules, and the rewriter through which passes change a graph. It keeps origins, so no pass has to."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.errors import IRError
from tracemark.ir.builder import Builder
from tracemark.ir.definition import as_tuple
from tracemark.ir.graph import Graph, Notes, Op, Value, any_origin, merged
from tracemark.ir.refusals import Unsupported

Rule: TypeAlias = Callable[[Builder, Op], Value | Sequence[Value] | None]
"""A function that builds the op's replacement, or returns None to leave the op alone. It may raise `Unsupported`."""

_Built = TypeVar("_Built")

_ANY_KIND = "*"
_MOST_REWRITES_PER_OP = 1000
_FEW_READERS = 3


class Rules:
    """A table of rules, indexed by the kind of op they start from."""

    def __init__(self, *others: "Rules") -> None:
        self._entries: list[tuple[tuple[str, ...], Rule]] = [entry for other in others for entry in other._entries]
        self._by_kind: dict[str, list[Rule]] = {}

    def on(self, *kinds: str) -> Callable[[Rule], Rule]:
        """Register a rule for these kinds of op, or for all when none is named."""

        def add(rule: Rule) -> Rule:
            self._entries.append((kinds or (_ANY_KIND,), rule))
            self._by_kind.clear()
            return rule

        return add

    def __getitem__(self, kind: str) -> list[Rule]:
        if kind not in self._by_kind:
            self._by_kind[kind] = [rule for kinds, rule in self._entries if kind in kinds or _ANY_KIND in kinds]
        return self._by_kind[kind]


class Rewriter:
    """Makes the changes of one pass, and signs the ops they touch with the pass's name."""

    def __init__(self, pass_name: str) -> None:
        self.pass_name = pass_name
        self.changed = False
        self.refusals: list[Refusal] = []

    def apply(self, rules: Rules, graph: Graph) -> None:
        """Rewrite until no rule matches anywhere in the graph or its regions."""
        pending = deque(graph.walk())
        queued = set(pending)
        allowance = _MOST_REWRITES_PER_OP * len(pending)
        while pending:
            op = pending.popleft()
            queued.discard(op)
            for rule in rules[op.kind] if op.graph else ():
                affected = self.rewrite(op, rule)
                if affected is None:
                    continue
                if (allowance := allowance - 1) < 0:
                    raise IRError(f"the rules of {self.pass_name} undo each other, around {op}")
                fresh = [other for other in dict.fromkeys(affected) if other not in queued]
                pending.extendleft(reversed(fresh))
                queued.update(fresh)
                break

    def rewrite(self, op: Op, rule: Rule) -> list[Op] | None:
        """Try one rule. The new ops get the origins of `op` and of all that dies with it.

        Returns the ops that may now match differently, or None when the rule declined.
        """
        assert op.graph is not None
        graph, anchor = op.graph, op.previous
        try:
            replacement = rule(_builder_before(graph, op), op)
        except Unsupported as error:
            replacement = None
            self.refusals.append(Refusal(op.origins[-1], str(error)))
        if replacement is None and op.previous is anchor:
            return None
        built = _ops_between(graph, anchor, op)
        if replacement is None:
            for unused in reversed(built):
                graph.remove(unused)
            return None

        values: tuple[Value, ...] = as_tuple(replacement)
        readers = [user for result in op.results for user in result.users if isinstance(user, Op)]
        self._redirect(op, values)
        # An operand that loses a reader may now be free to fuse into the reader that remains.
        neighbours = [user for operand in op.operands if len(operand.users) <= _FEW_READERS for user in operand.users]
        erased = self._erase_upwards(op, also_if_unused=built)
        created = [one for top in built if top.graph for one in (top, *(i for r in top.regions for i in r.walk()))]
        scaffolding = set(built)
        self._succeed(op, [one for one in reversed(erased) if one not in scaffolding], created)
        return [*created, *readers, *(user for user in neighbours if isinstance(user, Op) and user.graph)]

    def merge(self, duplicate: Op, survivor: Op) -> None:
        """Let an earlier op that computes the same thing stand for both."""
        self._redirect(duplicate, survivor.results)
        self.erase(duplicate)
        if survivor.kind != "constant":
            self._inherit([survivor], [survivor, duplicate])

    def fuse(self, ops: Sequence[Op], before: Op, build: Callable[[Builder], Sequence[Value]]) -> None:
        """Replace several ops at once. `build` gives a value for each of their results, and its ops get all origins."""
        values = iter(self._build_for(ops, before, build, before.notes))
        for op in ops:
            self._redirect(op, [next(values) for _ in op.results])
        for op in reversed(ops):
            if op.graph:
                self._erase_upwards(op, also_if_unused=())

    def recompute(
        self, op: Op, steps: Sequence[tuple[Op, Callable[[Builder], object]]], finish: Callable[[Builder], Value]
    ) -> None:
        """Compute an op's result anew, in steps that each stand for one old op and get only that one's origins."""
        for source, build in steps:
            self._build_for([source], op, build, source.notes)
        self._redirect(op, [self._build_for([op], op, finish, op.notes)])
        self._erase_upwards(op, also_if_unused=())

    def stand_in(self, source: Op, b: Builder, build: Callable[[Builder], _Built]) -> _Built:
        """Build the ops that stand for an old one inside a new region. They get its origins and notes."""
        return self._build_by(b, [source], build, source.notes)

    def note(self, op: Op, **notes: str) -> None:
        """Add notes to the op's debug records."""
        op.notes = tuple((dict(op.notes) | notes).items())

    def appending(self, graph: Graph, origins: tuple[Origin, ...]) -> Builder:
        """Return a builder that adds ops at the end of the graph, replacing nothing."""
        self.changed = True
        return Builder(graph, origins)

    def erase(self, op: Op) -> None:
        if op.graph is None or any(result.users for result in op.results):
            raise IRError(f"{op} cannot be erased")
        op.graph.remove(op)
        self.changed = True

    def _build_for(self, sources: Sequence[Op], before: Op, build: Callable[[Builder], _Built], notes: Notes) -> _Built:
        assert before.graph is not None
        return self._build_by(_builder_before(before.graph, before), sources, build, notes)

    def _build_by(self, b: Builder, sources: Sequence[Op], build: Callable[[Builder], _Built], notes: Notes) -> _Built:
        anchor = b.before.previous if b.before else b.graph.last
        result = build(b)
        built = _ops_between(b.graph, anchor, b.before)
        self._inherit(built, sources)
        for heir in built:
            heir.notes = notes
        return result

    def _redirect(self, op: Op, values: Sequence[Value]) -> None:
        if len(values) != len(op.results) or any(map(_conflict, op.results, values)):
            raise IRError(f"{self.pass_name} replaced {op}, of types {op.results}, with {values}")
        for result, value in zip(op.results, values, strict=True):
            result.redirect_users(value)
            value.holds += result.holds

    def _erase_upwards(self, root: Op, also_if_unused: Sequence[Op]) -> list[Op]:
        erased, candidates = [], [*also_if_unused, root]
        while candidates:
            op = candidates.pop()
            if op is root or _is_dead(op):
                candidates += [operand.op for operand in op.operands if operand.op and operand.op is not root]
                self.erase(op)
                erased.append(op)
        return erased

    def _succeed(self, root: Op, replaced: Sequence[Op], created: Sequence[Op]) -> None:
        """Hand down the origins of the replaced ops, of which `root` is the last, and its notes."""
        # A weight's op carries the origin of its first reader, which says nothing about this rewrite.
        sources = [op for op in replaced if op.kind != "constant"] or [root]
        if _only_reorders(sources, created):
            # A broadcast that sinks through a long chain would otherwise hand each op the origins of all before it.
            self._inherit(created[:-1], [root])
            self._inherit(created[-1:], sources)
        else:
            self._inherit(created, sources)
        for heir in created:
            heir.notes = heir.notes or root.notes

    def _inherit(self, heirs: Iterable[Op], sources: Sequence[Op]) -> None:
        lineage = merged([source.lineage for source in sources])
        passes = tuple(dict.fromkeys([*(name for source in sources for name in source.passes), self.pass_name]))
        for heir in heirs:
            heir.lineage, heir.passes = lineage, passes


def _builder_before(graph: Graph, op: Op) -> Builder:
    """Return a builder that inserts before the op. Its one origin stands in until the built ops inherit theirs."""
    return Builder(graph, (any_origin(op.lineage),), op)


def _conflict(old: Value, new: Value) -> bool:
    return old.type.conflicts_with(new.type)


def _only_reorders(old: Sequence[Op], new: Sequence[Op]) -> bool:
    """Return whether the last old op has only changed places with the kind of op that made its operands."""
    return len(new) == 2 and new[0].kind == old[-1].kind and {one.kind for one in old[:-1]} == {new[1].kind}


def _is_dead(op: Op) -> bool:
    # Whether a bound size is still needed takes a view of the whole graph, which the dead-code pass has.
    return op.graph is not None and not (any(result.users for result in op.results) or op.binds or op.has_effect)


def _ops_between(graph: Graph, after: Op | None, before: Op | None) -> list[Op]:
    ops, op = [], after.next if after else graph.first
    while op is not None and op is not before:
        ops.append(op)
        op = op.next
    return ops
