"""Checks on the values in IR text: that they have the right types, and that a short one is not vast."""

import ast
from collections.abc import Callable
from types import UnionType
from typing import Any

from tracemark.ir.types import check
from tracemark.support.limits import MOST_TERMS, check_count


def typed(function: Callable[..., Any], *kinds: type | UnionType) -> Callable[..., Any]:
    """For a record that would take any values, and fail only when it is used."""

    def call(*arguments: Any) -> Any:
        for place, (argument, kind) in enumerate(zip(arguments, kinds, strict=False), 1):
            check(isinstance(argument, kind), f"argument {place} cannot be of type {type(argument).__name__}")
        return function(*arguments)

    return call


def shallow(place: Any) -> Any:
    """A frame, an origin, or notes, which are pairs of strings. Lists of named lists would double at each line."""
    pairs = place if isinstance(place, tuple) else ()
    are_notes = all(isinstance(pair, tuple) and list(map(type, pair)) == [str, str] for pair in pairs)
    check(are_notes, "only a frame, an origin or notes can be named")
    return place


def check_expansion(size: ast.AST) -> int:
    """How many terms the size can have, once its products of sums are multiplied out."""
    operands = [check_expansion(one) for one in ast.iter_child_nodes(size) if isinstance(one, ast.expr)]
    is_product = isinstance(size, ast.BinOp) and isinstance(size.op, ast.Mult)
    terms = operands[0] * operands[1] if is_product else sum(operands) or 1
    check_count("terms", terms, MOST_TERMS)
    return terms
