"""Adds checks of what an entry point assumes about its sizes, for runtimes that know nothing of its signature."""

import ast
import math
from collections.abc import Iterator
from contextlib import suppress

import torch

from tracemark.debuginfo.locations import derived_from
from tracemark.ir import Builder, Dim, EntryPoint, Module, Rewriter, Symbol, SymDim, Value, dims
from tracemark.passes.precision.notes import NO_FLOATS
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_BITWISE = {ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor"}
_RELATIONS = {ast.Eq: "equal", ast.Lt: "less", ast.Gt: "less", ast.LtE: "less_equal", ast.GtE: "less_equal"}
_FUNCTIONS = {"min": "minimum", "max": "maximum"}


def check_conditions(module: Module, rewriter: Rewriter) -> None:
    """Add a check of each condition, and of each end of a size's range that the graph may rely on.

    Before:
        @condition("n <= 8", "the table has 8 rows")
    After:
        t0 = size(value=n)
        t1 = bind_size(t0, binds=[n__given])
        t2 = size(value=n__given)
        t3 = less_equal(t2, 8)
        require(t3, message="expected n <= 8, as the table has 8 rows")
    """
    for entry in module.entry_points.values():
        known = {size.name: size for size in entry.input_sizes()}
        given: dict[str, Dim] = {}
        for condition in (*entry.conditions, *_range_conditions(entry)):
            expression = size_expressions.parse(condition.expression)
            names = size_expressions.names_in(expression)
            users = (op for op in entry.graph if names & {size.name for size in op.needed_sizes()})
            origin = next((op.origins[-1] for op in users), entry.outputs[0].origin)
            b = rewriter.appending(entry.graph, (derived_from(origin),))
            for name in sorted(names - given.keys()):
                # Under a name with no range, or simplification would take the range as proof of the condition.
                given[name] = Symbol(f"{name}__given", -math.inf).dim
                b.bind_size(b.tensor(known[name].dim, torch.int64), binds=(given[name],))
            b.require(_truth(b, expression, given), message=f"expected {condition.expression}, as {condition.reason}")


def check_shapes(module: Module, rewriter: Rewriter) -> None:
    """Add a check that inputs which share a size agree on it.

    This follows lowering, since some fusions need a cache to have no other reader.

    Before:
        y = add(a, b)  # a and b are float32[n]
    After:
        y = add(a, b)
        require_shapes(a, b, unless_unread=[])
    """
    for entry in module.entry_points.values():
        inputs = [one for one in entry.graph.arguments if any(isinstance(size, SymDim) for size in one.shape)]
        if inputs:
            b = rewriter.appending(entry.graph, (derived_from(entry.outputs[0].origin),))
            check = b.build("require_shapes", *inputs, unless_unread=tuple(sorted(entry.carried_sizes)))
            rewriter.note(check, precision="int64", precision_reason=NO_FLOATS)


def _range_conditions(entry: EntryPoint) -> Iterator[Condition]:
    trees = [size_expressions.parse(one.expression) for one in entry.conditions]
    for size, value_of in entry.input_sizes().items():
        own = [size_expressions.formula(tree) for tree in trees if size_expressions.names_in(tree) == {size.name}]
        # An axis cannot be shorter than 0, though an int input can.
        ends = [(">=", size.lower, -1)] * (size.lower > 0 or value_of is not None) + [("<=", size.upper, 1)]
        for relation, end, outwards in ends if size.name not in entry.carried_sizes else ():
            if math.isfinite(end) and not any(_is_bound(test, size.name, int(end), outwards) for test in own):
                yield Condition(f"{size.name} {relation} {int(end)}", "the model was exported for that range")


def _is_bound(test: size_expressions.Formula, name: str, end: int, outwards: int) -> bool:
    """Return whether a condition already rules out what lies beyond that end, as the export's own bounds do."""
    beyond = [end + outwards * step for step in (1, 2, 3, 2**20, 2**20 + 1)]
    with suppress(ArithmeticError, ValueError):
        return not any(test({name: size}) for size in beyond)
    return False


def _truth(b: Builder, node: ast.expr, sizes: dict[str, Dim]) -> Value:
    match node:
        case ast.BoolOp(connective, [first, *others]):
            truth, kind = _truth(b, first, sizes), "logical_and" if isinstance(connective, ast.And) else "logical_or"
            for other in others:
                truth = b.build(kind, truth, _truth(b, other, sizes)).result
            return truth
        case ast.UnaryOp(ast.Not(), operand):
            return b.build("logical_not", _truth(b, operand, sizes)).result
        case ast.Compare(left, [ast.NotEq()], [right]):
            return b.build("logical_not", _truth(b, ast.Compare(left, [ast.Eq()], [right]), sizes)).result
        case ast.Compare(left, [relation], [right]):
            sides = [_number(b, side, sizes) for side in (left, right)]
            if any(side.dtype.is_floating_point for side in sides):
                sides = [b.cast(side, torch.float64) for side in sides]
            ordered = sides[::-1] if isinstance(relation, ast.Gt | ast.GtE) else sides
            return b.build(_RELATIONS[type(relation)], *ordered).result
    return b.cast(_number(b, node, sizes), torch.bool)


def _number(b: Builder, node: ast.expr, sizes: dict[str, Dim]) -> Value:
    """Compute an expression: in int64 if it is a dimension, and else in float64, which holds any size exactly."""
    if (dim := dims.from_syntax(node, sizes)) is not None:
        return b.tensor(dim, torch.int64)

    def apply(kind: str, *operands: ast.expr) -> Value:
        return b.build(kind, *(b.cast(_number(b, operand, sizes), torch.float64) for operand in operands)).result

    match node:
        case ast.Constant(float(number)):
            return b.tensor(number, torch.float64)
        case ast.UnaryOp(ast.USub(), operand):
            return apply("neg", operand)
        case ast.BinOp(left, ast.FloorDiv(), right):
            return b.build("floor", apply("div", left, right)).result
        case ast.BinOp(left, ast.Mod(), right):
            return apply("sub", left, ast.BinOp(ast.BinOp(left, ast.FloorDiv(), right), ast.Mult(), right))
        case ast.BinOp(left, operation, right) if type(operation) in _BITWISE:
            return b.build(
                _BITWISE[type(operation)], *(b.cast(_number(b, one, sizes), torch.int64) for one in (left, right))
            ).result
        case ast.BinOp(left, operation, right):
            return apply(_ARITHMETIC[type(operation)], left, right)
        case ast.Call(ast.Name("float" | "trunc" as name), [operand]):
            return b.cast(_number(b, operand, sizes), torch.float64 if name == "float" else torch.int64)
        case ast.Call(ast.Name(name) as function, [first, second, *rest]):
            return apply(_FUNCTIONS[name], first, ast.Call(function, [second, *rest], []) if rest else second)
        case ast.Call(ast.Name(name), [operand]):
            return apply(name, operand)
    return b.cast(_truth(b, node, sizes), torch.int64)
