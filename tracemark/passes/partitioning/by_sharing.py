"""Gives entry points that begin with the same computation one part for it, or says why they cannot share."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, zip_longest

from tracemark.debuginfo.locations import is_within
from tracemark.errors import ConversionError, UsageError, warn
from tracemark.ir import Module, Op, Rewriter
from tracemark.ir.matching import REARRANGING
from tracemark.passes.partitioning.by_cut import ops_from, unknown_module
from tracemark.passes.partitioning.matching import Match, Structures, settings_of
from tracemark.passes.partitioning.names import as_identifier
from tracemark.passes.partitioning.tags import Flow, Strategy, Tag, Tags, values_read, with_inner_ops

_ADAPTING = (*REARRANGING, "cast")


@dataclass(frozen=True)
class BySharing(Strategy):
    """A strategy that gives entry points which begin with the same computation one part for it, and a head each."""

    module: str | Mapping[str, str] | None = None
    """The path of a submodule to share with all that feeds it, or a path for each entry point, by name.

    Any difference there is an error, but a pooler that only some entry points use goes to their heads. By default, all
    that the entry points begin with is shared.
    """

    def __post_init__(self) -> None:
        paths = list(self.module.values()) if isinstance(self.module, Mapping) else [self.module]
        if self.module is not None and not (paths and all(isinstance(path, str) for path in paths)):
            raise UsageError(f"module takes a path, or a mapping from entry points to paths, not {self.module!r}")

    def _tag(self, module: Module, rewriter: Rewriter) -> Tags:
        if len(module.routes) < 2:
            raise UsageError("sharing needs at least two entry points")
        finder = _Finder(module)
        tags = finder.common_beginnings() if self.module is None else finder.shared_module(self.module)
        for name, flow in finder.flows.items():
            if any(op in tags for op in flow.placed):
                tags = dict.fromkeys(flow.placed, Tag(f"{name}_head")) | tags
        return tags


class _Finder:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._structures = Structures(module.graphs(), module.states)
        self._steps = {name: [step.part for step in route.steps] for name, route in module.routes.items()}
        self.flows = {name: Flow(entry.graph) for name, entry in module.entry_points.items()}

    def _match(self, first: str, second: str) -> dict[Op, Op]:
        ours, theirs = self.flows[first], self.flows[second]
        pairs = Match(self._structures, ours, theirs).ops
        return {op: pairs[op] for op in ours.placed if op in pairs and pairs[op] not in theirs.copied}

    def common_beginnings(self) -> Tags:
        """Tag a part for each group of entry points that begin alike: three may share some layers, and two more."""
        alike = self._equal_ops()
        groups: dict[frozenset[str], list[Op]] = {}
        for ops in alike:
            groups.setdefault(frozenset(ops), []).append(next(iter(ops.values())))
        chosen = sorted((group for group, ops in groups.items() if self._read_weights(ops)), key=len, reverse=True)
        if not chosen and all(sum(part in steps for steps in self._steps.values()) < 2 for part in self.flows):
            advice = "give BySharing a module (--share-module) to learn where they differ"
            warn(f"the entry points begin with nothing to share; {advice}")
        tags: Tags = {}
        for ops in alike:
            for number, group in enumerate(chosen):
                if group <= ops.keys():
                    tag = Tag(f"shared_{number + 1}" if len(chosen) > 1 else "shared", shared=True)
                    tags |= {ops.pop(name): tag for name in group}
        return tags

    def _equal_ops(self) -> list[dict[str, Op]]:
        """Return sets of ops that compute the same thing, each by graph. No route runs two graphs of one set."""
        sets: dict[Op, dict[str, Op]] = {}
        names = list(self.flows)
        for index, name in enumerate(names):
            for earlier in names[:index]:
                for ours, theirs in self._match(earlier, name).items() if self._apart(earlier, name) else ():
                    ops = sets.get(ours, {earlier: ours})
                    if theirs not in sets and all(self._apart(other, name) for other in ops):
                        ops[name] = theirs
                        sets[ours] = sets[theirs] = ops
        return list({id(ops): ops for ops in sets.values()}.values())

    def _apart(self, first: str, second: str) -> bool:
        return not any(first in steps and second in steps for steps in self._steps.values())

    def _read_weights(self, ops: list[Op]) -> bool:
        """Return whether the ops read weights. Without any, two models share no more than the odd cast of a mask."""
        flow = next(flow for flow in self.flows.values() if ops[0] in flow.sources)
        feeding = (inner for op in flow.upstream(ops, flow.copied.__contains__) for inner in with_inner_ops(op))
        return any(op.kind == "constant" and (op["value"].name or not op["value"].is_small) for op in feeding)

    def shared_module(self, asked: str | Mapping[str, str]) -> Tags:
        paths = dict.fromkeys(self._steps, asked) if isinstance(asked, str) else dict(asked)
        holders = {}
        for entry, path in paths.items():
            if entry not in self._steps:
                raise UsageError(f"there is no entry point named {entry!r}; the program has {', '.join(self._steps)}")
            if parts := [part for part in self._steps[entry] if ops_from(self.flows[part].graph, path)]:
                holders[entry] = parts
            elif not isinstance(asked, str):
                raise unknown_module(self._module, path, f" of {entry!r}")
        path = next(iter(paths.values()))
        if not holders:
            raise unknown_module(self._module, path)
        if len(holders) < 2:
            raise UsageError(
                f"only the entry point {min(holders)!r} has the module {path!r}; "
                "if the others call it something else, give a path for each entry point"
            )
        # An earlier strategy may have spread the module over several parts of each entry point.
        tags: Tags = {}
        for number, column in enumerate(zip_longest(*holders.values())):
            if None in column:
                raise ConversionError(
                    f"{path!r} cannot be shared: the entry points have it in unequal numbers of parts"
                )
            sides = {part: (entry, paths[entry]) for part, entry in zip(column, holders, strict=True)}
            if len(sides) > 1:
                tags |= dict.fromkeys(
                    self._module_ops(sides), Tag(as_identifier(path) or "shared", number, shared=True)
                )
        return tags

    def _module_ops(self, sides: Mapping[str, tuple[str, str]]) -> list[Op]:
        """Return the ops to share in all the graphs, given the entry point and the module's path for each."""
        matches = {pair: self._match(*pair) for pair in combinations(sides, 2)}
        for (one, other), pairs in matches.items():
            ours = _Divergence.of(*sides[one], self.flows[one], set(pairs))
            theirs = _Divergence.of(*sides[other], self.flows[other], set(pairs.values()))
            if (ours.op and theirs.op) or any(side.op and not side.only_pools for side in (ours, theirs)):
                raise ConversionError(
                    f"{ours.entry!r} and {theirs.entry!r} cannot share {sides[one][1]!r}: "
                    + _first_difference(self._structures, ours, theirs)
                )
        first, *others = sides
        twins = [matches[first, other] for other in others]
        flows = ((self.flows[name], path) for name, (_, path) in sides.items())
        wanted = {op for flow, path in flows for op in flow.upstream(ops_from(flow.graph, path))}
        common = (op for op in self.flows[first].placed if all(op in pairs for pairs in twins))
        alike = ([op, *(pairs[op] for pairs in twins)] for op in common)
        return [op for ops in alike if wanted.intersection(ops) for op in ops]


@dataclass(frozen=True, slots=True)
class _Divergence:
    """The place where one graph stops matching the other: its first op without a counterpart, if it has one."""

    entry: str
    flow: Flow
    op: Op | None
    only_pools: bool
    """Whether all that is left of the module works on fewer axes than what was matched, unlike a further layer."""

    @staticmethod
    def of(entry: str, path: str, flow: Flow, matched: set[Op]) -> "_Divergence":
        """Find the divergence within the module at `path`, or before it."""
        # A check needs no counterpart, nor does a last reshape or cast, which depends on what the head does next.
        inside = (op for op in flow.computing() - flow.copied if is_within(op.origins[-1].module_path, path))
        needed = flow.upstream(op for op in inside if op.kind not in _ADAPTING)
        left = [op for op in needed if op not in matched and op not in flow.copied]
        common = matched - flow.copied
        rank = max((value.rank for op in left for value in values_read(op) if value.op in common), default=0)
        only_pools = all(result.rank < rank for op in left if op.kind not in _ADAPTING for result in op.results)
        # A check of indices differs where its table does, and the table is what the user knows.
        first = next((op for op in left if op.kind != "check_indices"), None)
        return _Divergence(entry, flow, first or next(iter(left), None), only_pools)

    def ops(self) -> list[Op]:
        """Return the diverging op, after the work on weights and sizes that feeds it."""
        feeding = self.flow.upstream([self.op] if self.op else [], within=self.flow.copied.__contains__)
        return [inner for op in feeding for inner in with_inner_ops(op)]

    def describe(self, op: Op | None) -> str:
        if op is None:
            return f"{self.entry!r} has nothing more"
        operands = [str(operand.type) for operand in op.operands]
        attributes = [f"{name}={value}" for name, value in op.attributes.items()]
        return f"{self.entry!r} has {op.kind}({', '.join([*operands, *attributes])}) at {op.origins[-1]}"


def _first_difference(structures: Structures, ours: _Divergence, theirs: _Divergence) -> str:
    work = [[op for op in side.ops() if op.kind != "constant"] for side in (ours, theirs)]
    for a, b in zip(*work, strict=True) if len(work[0]) == len(work[1]) else ():
        if a.kind != b.kind or len(a.operands) != len(b.operands):
            return _in_structure(ours.describe(a), theirs.describe(b))
        if not a.definition.is_pure:
            return f"{ours.describe(a)}, whose results may differ from one run to the next"
        for x, y in zip(a.operands, b.operands, strict=True):
            if x.op and y.op and x.constant and y.constant and structures.value(x) != structures.value(y):
                if x.constant.name or x.rank or y.rank:
                    return _in_weights((a, x.op), (b, y.op))
                numbers = [f", with the number {one.tensor().item()}" for one in (x.constant, y.constant)]
                return _in_structure(ours.describe(a) + numbers[0], theirs.describe(b) + numbers[1])
        if settings_of(a) != settings_of(b):
            return _in_structure(ours.describe(a), theirs.describe(b))
    return _in_structure(ours.describe(ours.op), theirs.describe(theirs.op))


def _in_structure(ours: str, theirs: str) -> str:
    return f"they differ in structure, first where\n  {ours}\n  {theirs}"


def _in_weights(*sides: tuple[Op, Op]) -> str:
    """Describe a difference in weights. Each side is an op and the constant that it reads."""
    named = [(reader, constant["value"].name) for reader, constant in sides if constant["value"].name]
    # Equal weights are merged under the first one's name, so trust a name that fits the reader's own module.
    own = [one for one in named if one[1].rpartition(".")[0] in (origin.module_path for origin in one[0].origins)]
    if named:
        reader, name = (own or named)[0]
        what = f"the parameter {name!r} of the module {name.rpartition('.')[0]!r}"
    else:
        reader, folded = sides[0]
        what = f"a constant that is computed from the parameters of the module {folded.origins[-1].module_path!r}"
    ours, theirs = (constant.result.type for _, constant in sides)
    how = "values" if ours == theirs else f"type ({ours} and {theirs})"
    return f"{what} differs in its {how}; it is read at {reader.origins[-1]}"
