"""Reduces the ranges and conditions of an entry point's sizes to a few checks that accept exactly the same sizes.

An export repeats itself. For `height // 4 > 1`, `height >= 4` and `height // 4 * width != width`, it is enough to check
that the height is at least 8 and the width at least 1.
"""

import ast
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tracemark.ir import Dim, EntryPoint, Symbol, dims
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition

_AS_EXPORTED = "the model was exported for that range"
_HUGE = 2**40
"""A bound is sought within this distance of 0."""
_FARTHEST_RAISE = 1024


@dataclass(frozen=True, slots=True)
class Bound:
    size: Symbol
    relation: str
    """Either ">=" or "<="."""
    end: int
    reason: str


def needed_checks(entry: EntryPoint) -> tuple[list[Bound], list[Condition]]:
    """Return the bounds to check, and the conditions that those leave open. These may rely on their sizes' ranges."""
    ranges = _Ranges(entry)
    conditions = [
        (part, one.reason)
        for one in entry.conditions
        for part in size_expressions.conjuncts(size_expressions.parse(one.expression))
    ]
    for condition, reason in conditions:
        ranges.narrow_to_match(condition, reason)
    for name in ranges.sizes.keys() - entry.carried_sizes:
        ranges.narrow_as_declared(name)
    for condition, reason in conditions:
        for name in sorted(size_expressions.names_in(condition)):
            ranges.raise_if_that_settles(name, condition, reason)

    left_open = []
    for condition, reason in conditions:
        if (rest := _reduced(condition, ranges.as_dims())) is not True:
            rest = condition if rest is False else rest
            left_open.append(Condition(ast.unparse(rest), reason))
            for name in size_expressions.names_in(rest):
                ranges.narrow_as_declared(name)
    return list(ranges.bounds()), left_open


class _Ranges:
    """The range that each size has once the bounds found so far are checked."""

    def __init__(self, entry: EntryPoint) -> None:
        inputs = entry.input_sizes()
        self.sizes = {size.name: size for size in inputs}
        # An axis cannot be shorter than 0, though an int input can.
        self._lowest = {size.name: 0 if value_of is None else -math.inf for size, value_of in inputs.items()}
        self._bounds: dict[tuple[str, str], Bound] = {}

    def bounds(self) -> Iterator[Bound]:
        keys = ((name, relation) for name in self.sizes for relation in (">=", "<="))
        return (self._bounds[key] for key in keys if key in self._bounds)

    def as_dims(self) -> dict[str, Dim]:
        return {name: Symbol(name, *self._ends(name)).dim for name in self.sizes}

    def narrow_as_declared(self, name: str) -> None:
        self._narrow(name, self.sizes[name].lower, self.sizes[name].upper, _AS_EXPORTED)

    def narrow_to_match(self, condition: ast.expr, reason: str) -> None:
        """Add the bound that says the same as a condition on one size, if there is one."""
        names = size_expressions.names_in(condition)
        if len(names) != 1:
            return
        (name,), formula = names, size_expressions.formula(condition)

        def holds(size: int) -> bool:
            with suppress(ArithmeticError, ValueError):
                return bool(formula({name: size}))
            return False

        lowest = self._lowest[name]
        candidates, is_floor = range(int(max(lowest, -_HUGE)), _HUGE), holds(_HUGE)
        edge = _first(candidates, lambda size: holds(size) == is_floor)
        if edge == candidates.start:
            return
        below, above = (lowest, edge - 1), (edge, math.inf)
        (lower, upper), outside = (above, below) if is_floor else (below, above)
        if _splits(condition, {}, name, (lower, upper), outside):
            self._narrow(name, lower, upper, reason)

    def raise_if_that_settles(self, name: str, condition: ast.expr, reason: str) -> None:
        """Raise a size's lower bound, if the condition fails only near it, as many do for an empty batch."""
        (lower, upper), sizes = self._ends(name), self.as_dims()

        def may_hold(size: int) -> bool:
            return _reduced(condition, {**sizes, name: size}) is not False

        if -math.inf < lower < upper and not may_hold(int(lower)):
            edge = _first(range(int(lower), int(min(upper, lower + _FARTHEST_RAISE))), may_hold)
            if _splits(condition, sizes, name, (edge, upper), (lower, edge - 1)):
                self._narrow(name, edge, upper, reason)

    def _ends(self, name: str) -> tuple[float, float]:
        lower, upper = (self._bounds.get((name, relation)) for relation in (">=", "<="))
        return lower.end if lower else self._lowest[name], upper.end if upper else math.inf

    def _narrow(self, name: str, lower: float, upper: float, reason: str) -> None:
        old_lower, old_upper = self._ends(name)
        if lower > old_lower:
            self._bounds[name, ">="] = Bound(self.sizes[name], ">=", int(lower), reason)
        if upper < old_upper:
            self._bounds[name, "<="] = Bound(self.sizes[name], "<=", int(upper), reason)


def _first(sizes: range, test: Callable[[int], bool]) -> int:
    """Guess by bisection from where on the test passes."""
    return sizes.start + bisect_left(sizes, True, key=test)


def _splits(
    condition: ast.expr, sizes: Mapping[str, Dim], name: str, inside: dims.Bounds, outside: dims.Bounds
) -> bool:
    """Return whether the condition is proved to hold while a size is in one range, and to fail in the other."""

    def within(lower: float, upper: float) -> ast.expr | bool:
        # Counted from its least value, a size from 8 to 15 shows that it gives 1 when divided by 8.
        start = int(lower) if math.isfinite(lower) else 0
        rest = 0 if lower == upper else Symbol(name, lower - start, upper - start).dim
        return _reduced(condition, {**sizes, name: start + rest})

    return within(*outside) is False and within(*inside) is True


def _reduced(condition: ast.expr, sizes: Mapping[str, Dim]) -> ast.expr | bool:
    """Return a condition's truth if the ranges prove it, and else the part of it that they leave open."""
    divisions = (one for one in ast.walk(condition) if isinstance(one, ast.BinOp))
    divisors = (one.right for one in divisions if isinstance(one.op, ast.Mod | ast.FloorDiv))
    if any(dims.from_syntax(divisor, sizes) == 0 for divisor in divisors):
        return False
    match condition:
        case ast.BoolOp(connective, values):
            decisive, parts = isinstance(connective, ast.Or), [_reduced(value, sizes) for value in values]
            rest = [part for part in parts if not isinstance(part, bool)]
            if any(part is decisive for part in parts):
                return decisive
            return ast.BoolOp(connective, rest) if len(rest) > 1 else rest[0] if rest else not decisive
        case ast.Compare():
            truth = _truth_of(comparison_in(condition, sizes))
            return condition if truth is None else truth
    return condition


def comparison_in(condition: ast.expr, sizes: Mapping[str, Dim]) -> tuple[Dim, str, Dim] | None:
    """Return a comparison of whole numbers as two sizes and one of "<=", "==" and "!=", or None for anything else."""
    if not isinstance(condition, ast.Compare):
        return None
    left, right = (dims.from_syntax(side, sizes) for side in (condition.left, *condition.comparators))
    if left is None or right is None:
        return None
    forms: dict[type, tuple[Dim, str, Dim]] = {
        ast.LtE: (left, "<=", right),
        ast.Lt: (left + 1, "<=", right),
        ast.GtE: (right, "<=", left),
        ast.Gt: (right + 1, "<=", left),
        ast.Eq: (left, "==", right),
        ast.NotEq: (left, "!=", right),
    }
    return forms[type(condition.ops[0])]


def _truth_of(comparison: tuple[Dim, str, Dim] | None) -> bool | None:
    if comparison is None:
        return None
    left, relation, right = comparison
    if relation == "<=":
        return True if dims.at_most(left, right) else False if dims.at_most(right + 1, left) else None
    return relation == "==" if left == right else relation == "!=" if dims.differ(left, right) else None
