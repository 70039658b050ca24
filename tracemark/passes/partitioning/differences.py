"""Says why two graphs that were to share a module cannot."""

from dataclasses import dataclass

from tracemark.formats.places import is_within
from tracemark.ir import Op
from tracemark.ir.matching import REARRANGING
from tracemark.passes.partitioning.flow import Flow, values_read, with_inner_ops
from tracemark.passes.partitioning.matching import Structures, settings_of

_ADAPTING = (*REARRANGING, "cast")


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where one graph stops matching the other: at its first op that has no counterpart, if it has one."""

    entry: str
    flow: Flow
    op: Op | None
    only_pools: bool
    """Whether all that is left of the module works on fewer axes than what was matched, unlike a further layer."""

    @staticmethod
    def of(entry: str, path: str, flow: Flow, matched: set[Op]) -> "Divergence":
        """Within the module at `path`, or before it.

        A check need not have a counterpart, nor a last reshape or cast, which depends on what the head does next.
        """
        inside = (op for op in flow.computing() - flow.copied if is_within(op.origins[-1].module_path, path))
        needed = flow.upstream(op for op in inside if op.kind not in _ADAPTING)
        left = [op for op in needed if op not in matched and op not in flow.copied]
        common = matched - flow.copied
        rank = max((value.rank for op in left for value in values_read(op) if value.op in common), default=0)
        only_pools = all(result.rank < rank for op in left if op.kind not in _ADAPTING for result in op.results)
        # A check of indices differs where its table does, and the table is what the user knows.
        first = next((op for op in left if op.kind != "check_indices"), None)
        return Divergence(entry, flow, first or next(iter(left), None), only_pools)

    def ops(self) -> list[Op]:
        """That op, after the work on weights and sizes that feeds it."""
        feeding = self.flow.upstream([self.op] if self.op else [], within=self.flow.copied.__contains__)
        return [inner for op in feeding for inner in with_inner_ops(op)]

    def describe(self, op: Op | None) -> str:
        if op is None:
            return f"{self.entry!r} has nothing more"
        operands = [str(operand.type) for operand in op.operands]
        attributes = [f"{name}={value}" for name, value in op.attributes.items()]
        return f"{self.entry!r} has {op.kind}({', '.join([*operands, *attributes])}) at {op.origins[-1]}"


def first_difference(structures: Structures, ours: Divergence, theirs: Divergence) -> str:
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
    """Each side is an op and the constant that it reads."""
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
