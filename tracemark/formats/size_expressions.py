"""Arithmetic over named sizes, written in a small subset of Python and evaluated without `eval`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

Formula = Callable[[Mapping[str, Any]], Any]

FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    "round": round,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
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
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{text[:80]!r} is not a size expression") from error


def names_in(node: ast.expr) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)} - FUNCTIONS.keys()


def formula(node: ast.expr, functions: Mapping[str, Callable[..., Any]] = FUNCTIONS) -> Formula:
    """A function from the sizes' values to the expression's. Raises ValueError outside the subset."""

    def apply(function: Callable[..., Any], *operands: ast.expr) -> Formula:
        parts = [formula(operand, functions) for operand in operands]
        return lambda sizes: function(*[part(sizes) for part in parts])

    match node:
        case ast.Constant(value=int() | float() as number):
            return lambda sizes: number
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
    raise ValueError(f"{ast.unparse(node)[:80]!r} is not a size expression")
