"""Says why two graphs that were to share a module cannot."""

from dataclasses import dataclass

from tracemark.ir import Op
from tracemark.ir.constants import Constant
from tracemark.passes.partitioning.flow import Flow, with_inner_ops
from tracemark.passes.partitioning.matching import Structures, settings_of


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where one graph stops matching the other: at its first op that has no counterpart, if it has one."""

    entry: str
    flow: Flow
    op: Op | None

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
    pairs = list(zip(*work, strict=False)) if len(work[0]) == len(work[1]) else []
    for a, b in pairs:
        if not a.definition.is_pure and a.kind == b.kind:
            return f"{ours.describe(a)}, whose results may differ from one run to the next"
        if settings_of(a) != settings_of(b) or len(a.operands) != len(b.operands):
            return _in_structure(ours.describe(a), theirs.describe(b))
        for x, y in zip(a.operands, b.operands, strict=True):
            if x.constant and y.constant and structures.value(x) != structures.value(y):
                return _in_weights(ours, theirs, (a, b), (x.constant, y.constant))
    return _in_structure(ours.describe(ours.op), theirs.describe(theirs.op))


def _in_structure(ours: str, theirs: str) -> str:
    return f"they differ in structure, first where\n  {ours}\n  {theirs}"


def _in_weights(ours: Divergence, theirs: Divergence, ops: tuple[Op, Op], weights: tuple[Constant, Constant]) -> str:
    # Equal weights are merged under the first one's name, so trust a name that fits the op's own module.
    owners = [(weight.name, weight.name.rpartition(".")[0], op) for weight, op in zip(weights, ops, strict=True)]
    fitting = [one for one in owners if any(origin.module_path == one[1] for origin in one[2].origins)]
    name, owner, op = next((one for one in (*fitting, *owners) if one[0]), ("", "", ops[0]))
    if not name and not weights[0].type.rank:
        values = (
            f"{side.describe(op)}, with {weight.tensor().item()}"
            for side, op, weight in zip((ours, theirs), ops, weights, strict=True)
        )
        return _in_structure(*values)
    what = f"the parameter {name!r}" if name else "a constant"
    how = "values" if weights[0].type == weights[1].type else f"type ({weights[0].type} and {weights[1].type})"
    module = owner or op.origins[-1].module_path
    return f"{what} of the module {module!r} differs in its {how}; it is read at {op.origins[-1]}"
