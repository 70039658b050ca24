"""Follows the signs from a decomposition through the IR, and refuses it if any reaches a result.

Each value is known to be what eager computes times a set of `Sign`s, or else is `_Lost`.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tracemark.converter.importer.signs import rules
from tracemark.converter.importer.signs.patterns import Decomposition, SignSources
from tracemark.converter.importer.signs.rules import RULES, DoesNotCancel, Operand, Rule, Signs
from tracemark.debuginfo.locations import Origin, Refusal
from tracemark.ir import Graph, Op, Value
from tracemark.ir.matching import producer, uniform_number

_ADVICE = "use the vectors so that the signs cancel, as in `U @ Vh`, `(U * S) @ Vh`, `V @ V.mT` or `V.abs()`"


@dataclass(frozen=True, slots=True)
class _Lost:
    """A value that depends on a decomposition's signs in a way that cannot cancel any more."""

    source: Decomposition
    culprit: Origin


def refusals_for_signs(graph: Graph, sources: SignSources, results: Iterable[Value]) -> list[Refusal]:
    """Refuse each decomposition on whose signs the results may depend, and check in the graph what that assumes."""
    if not sources.vectors:
        return []
    proof = _Proof(sources)
    proof.follow(graph)
    proof.observe(results)
    return list(proof.refusals.values())


class _Proof:
    def __init__(self, sources: SignSources) -> None:
        self._sources = sources
        self._known: dict[Value, Signs | _Lost] = {}
        self.refusals: dict[Decomposition, Refusal] = {}

    def follow(self, graph: Graph) -> None:
        for op in graph:
            for region in op.regions:
                self.follow(region)
            inputs = [*op.operands, *(result for region in op.regions for result in region.results)]
            if (op.has_effect or op.binds) and (op.kind != "cond" or self._known.get(op.operands[0])):
                self.observe(inputs)
            for result in op.results:
                if sign := self._sources.vectors.get(result):
                    self._known[result] = frozenset([sign])
                elif matrices := self._sources.determinants.get(result):
                    self._derive(result, rules.determinant, [matrices])
                elif op.kind == "cond":
                    sides = [region.results[op.results.index(result)] for region in op.regions]
                    self._derive(result, rules.choice, [*op.operands, *sides])
                elif argument := _argument_of_sign(op):
                    self._derive(result, rules.odd, [argument])
                else:
                    self._derive(result, RULES.get(op.kind), inputs)

    def observe(self, values: Iterable[Value]) -> None:
        for known in filter(None, map(self._known.get, values)):
            through = ""
            if isinstance(known, _Lost):
                through = f" through {known.culprit.torch_op} at {known.culprit.source_location}"
            source = _source_of(known)
            reason = f"the signs of its vectors would not match eager's, and the result depends on them{through}"
            self.refusals.setdefault(source, Refusal(source.origin, f"{reason}; {_ADVICE}"))

    def _derive(self, result: Value, rule: Rule | None, inputs: Sequence[Value]) -> None:
        known = [self._known.get(one, frozenset()) for one in inputs]
        if not any(known):
            return
        assert result.op is not None
        signs = [one for one in known if not isinstance(one, _Lost)]
        if len(signs) < len(known):
            self._known[result] = next(one for one in known if isinstance(one, _Lost))
            return
        self._known[result] = _Lost(_source_of(next(filter(None, signs))), result.op.origins[-1])
        if rule:
            with suppress(DoesNotCancel):
                self._known[result] = rules.broadcast(rule(result.op, *map(Operand, inputs, signs)), result.shape)


def _source_of(known: Signs | _Lost) -> Decomposition:
    return known.source if isinstance(known, _Lost) else min((one.source for one in known), key=repr)


def _argument_of_sign(op: Op) -> Value | None:
    """Return `x` if the op is `(x > 0) - (x < 0)`, which is how `sign(x)` is lowered."""
    casts = [producer(one, "cast") for one in op.operands] if op.kind == "sub" else []
    tests = [test.operands for cast in casts if cast and (test := producer(cast.operands[0], "less"))]
    if len(tests) != 2:
        return None
    (low, x), (same, high) = tests
    return x if x is same and uniform_number(low) == 0 == uniform_number(high) else None
