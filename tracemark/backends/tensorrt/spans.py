"""The least, usual and greatest value of a size, and arithmetic on those."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition


class Span(NamedTuple):
    min: int
    opt: int
    max: int

    def joined(self, other: "Span") -> "Span":
        """For a part that several entry points run. The first one's opt stands."""
        return Span(min(self.min, other.min), self.opt, max(self.max, other.max))


@cache
def _compiled(expression: str) -> tuple[size_expressions.Formula, frozenset[str]]:
    try:
        tree = size_expressions.parse(expression)
        return size_expressions.formula(tree), frozenset(size_expressions.names_in(tree))
    except ValueError:
        # Other exporters put any text in the name of a size.
        return (lambda sizes: sizes[expression]), frozenset([expression])


def names_in(axis: int | str) -> frozenset[str]:
    return _compiled(axis)[1] if isinstance(axis, str) else frozenset()


def axis_value(axis: int | str, sizes: Mapping[str, int]) -> int:
    return axis if isinstance(axis, int) else sizes[axis] if axis in sizes else int(_compiled(axis)[0](sizes))


def points_of(spans: Mapping[str, Span]) -> list[dict[str, int]]:
    """All the sizes at their min, at their opt, and at their max."""
    return [{name: getattr(span, label) for name, span in spans.items()} for label in Span._fields]


def axis_span(axis: int | str, spans: Mapping[str, Span]) -> Span:
    return Span(*(axis_value(axis, point) for point in points_of(spans)))


def solve(axis: str, wanted: Span, name: str, others: Mapping[str, Span]) -> Span | None:
    """The span of one size that gives an axis the wanted one, if the axis is linear in that size."""
    try:
        offsets, at_one = (axis_span(axis, {**others, name: Span(one, one, one)}) for one in (0, 1))
        triples = zip(wanted, offsets, at_one, strict=True)
        solution = Span(*((size - offset) // (step - offset) for size, offset, step in triples))
        return solution if axis_span(axis, {**others, name: solution}) == wanted else None
    except (ArithmeticError, ValueError):
        return None


def broken(conditions: Iterable[Condition], point: Mapping[str, int]) -> list[Condition]:
    def holds(condition: Condition) -> bool:
        try:
            return bool(axis_value(condition.expression, point))
        except (ArithmeticError, ValueError):
            return False

    return [condition for condition in conditions if not holds(condition)]
