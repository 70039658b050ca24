"""Parses and evaluates arithmetic over named sizes, written in a small subset of Python, without `eval`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from tracemark.support.limits import DEEPEST_EXPRESSION, LONGEST_EXPRESSION

Formula = Callable[[Mapping[str, Any]], Any]

FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    # Rounding an int to a hostile number of digits would never end.
    "round": lambda number, *digits: round(float(number) if digits else number, *digits),
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    # It is about an input's array, and so holds for any sizes.
    "contiguous": lambda name: True,
}

OPERATORS: Mapping[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, so that a hostile exponent cannot exhaust memory
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: lambda left, right: left and right,
    ast.Or: lambda left, right: left or right,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def parse(text: str) -> ast.expr:
    if len(text) > LONGEST_EXPRESSION:
        raise ValueError(f"{text[:80]!r} is longer than a size expression may be, {LONGEST_EXPRESSION:,} characters")
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{text[:80]!r} is not a size expression") from error
    _check_depth(tree)
    return tree


def conjuncts(condition: ast.expr) -> list[ast.expr]:
    """Return the parts of a condition that must all hold."""
    return condition.values if isinstance(condition, ast.BoolOp) and isinstance(condition.op, ast.And) else [condition]


def names_in(node: ast.expr) -> set[str]:
    """Return the names of the sizes in an expression, which may be named like functions."""
    nodes = list(ast.walk(node))
    called = {one.func for one in nodes if isinstance(one, ast.Call) and getattr(one.func, "id", "") in FUNCTIONS}
    return {one.id for one in nodes if isinstance(one, ast.Name) and one not in called}


def contiguity_of(name: str) -> str:
    """Return the condition that an input's elements lie in row-major order with no gaps."""
    return f"contiguous({name!r})"


def formula(node: ast.expr, functions: Mapping[str, Callable[..., Any]] = FUNCTIONS) -> Formula:
    """Compile an expression to a function of the sizes' values. Raise ValueError if it is outside the subset.

    The function raises ValueError or ArithmeticError where the expression has no value.
    """
    compiled = _compile(node, functions)

    def evaluate(sizes: Mapping[str, Any]) -> Any:
        try:
            return compiled(sizes)
        except TypeError as error:
            raise ValueError(f"{_shown(node)!r} has no value: {error}") from error

    return evaluate


def _check_depth(node: ast.expr) -> None:
    level = [node]
    for _ in range(DEEPEST_EXPRESSION):
        level = [child for one in level for child in ast.iter_child_nodes(one) if isinstance(child, ast.expr)]
        if not level:
            return
    raise ValueError(f"a size expression is nested more than {DEEPEST_EXPRESSION} levels deep")


def _compile(node: ast.expr, functions: Mapping[str, Callable[..., Any]]) -> Formula:
    def apply(function: Callable[..., Any], *operands: ast.expr) -> Formula:
        parts = [_compile(operand, functions) for operand in operands]
        return lambda sizes: function(*[part(sizes) for part in parts])

    match node:
        case ast.Constant(value=int() | float() as number):
            return lambda sizes: number
        case ast.Call(func=ast.Name(id="contiguous"), args=[ast.Constant(value=str())], keywords=[]):
            return lambda sizes: True
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return apply(OPERATORS[type(op)], operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return apply(OPERATORS[type(op)], left, right)
        case ast.Compare(left=left, ops=[relation], comparators=[right]) if type(relation) in OPERATORS:
            return apply(OPERATORS[type(relation)], left, right)
        case ast.BoolOp(op=connective, values=values):
            return apply(lambda *truths: reduce(OPERATORS[type(connective)], truths), *values)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in functions:
            return apply(functions[name], *arguments)
    raise ValueError(f"{_shown(node)!r} is not a size expression")


def _shown(node: ast.expr) -> str:
    try:
        return ast.unparse(node)[:80]
    except RecursionError:
        return type(node).__name__
