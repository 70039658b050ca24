"""Expands the composites that a target has no kernel for."""

from collections.abc import Sequence

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.definition import DEFINITIONS, as_tuple
from tracemark.passes.target import Target


def decomposition_rules(target: Target) -> Rules:
    rules = Rules()

    @rules.on(*(kind for kind, definition in DEFINITIONS.items() if definition.decompose))
    def decompose(b: Builder, op: Op) -> Sequence[Value] | None:
        if target.keeps(op):
            return None
        assert op.definition.decompose is not None
        return as_tuple(op.definition.decompose(b, *op.operands, **op.attributes))

    return rules
