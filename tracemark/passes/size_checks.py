"""Adds checks of what an entry point assumes about its sizes, for runtimes that know nothing of its signature."""

import ast

import torch

from tracemark.debuginfo.locations import derived_from
from tracemark.ir import Builder, Dim, EntryPoint, Module, Rewriter, SymDim, Value, dims
from tracemark.passes.precision.notes import NO_FLOATS
from tracemark.passes.size_conditions import Bound, comparison_in, needed_checks
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_BITWISE = {ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor"}
_RELATIONS = {ast.Eq: "equal", ast.Lt: "less", ast.Gt: "less", ast.LtE: "less_equal", ast.GtE: "less_equal"}
_FUNCTIONS = {"min": "minimum", "max": "maximum"}


def check_conditions(module: Module, rewriter: Rewriter) -> None:
    """Add checks of the conditions, and of each end of a size's range that the graph may rely on.

    Bounds that have the same reason share one check, and a condition that follows from the bounds needs none.

    Before:
        @condition("n // 3 > 0", "it is pooled")
        @condition("m >= 2", "it is pooled")
        @condition("m * n > m", "it is flattened")
    After:
        require_sizes(left=[2, 3], relation="<=", right=[m, n], expected="m >= 2 and n >= 3", reason="it is pooled")
    """
    for entry in module.entry_points.values():
        bounds, conditions = needed_checks(entry)
        alike: dict[tuple[str, str], list[Bound]] = {}
        for bound in bounds:
            alike.setdefault((bound.relation, bound.reason), []).append(bound)
        for group in alike.values():
            _check_bounds(_checking(entry, rewriter, {bound.size.name for bound in group}), group)
        sizes: dict[str, Dim] = {size.name: size.dim for size in entry.input_sizes()}
        for condition in conditions:
            tree = size_expressions.parse(condition.expression)
            b = _checking(entry, rewriter, size_expressions.names_in(tree))
            if comparison := comparison_in(tree, sizes):
                _check_comparison(b, *comparison, condition)
            else:
                b.require(_truth(b, tree, sizes), message=f"expected {condition.expression}, as {condition.reason}")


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


def _checking(entry: EntryPoint, rewriter: Rewriter, names: set[str]) -> Builder:
    """Return a builder for a check of these sizes, which gets the line of the first op that needs one of them."""
    users = (op for op in entry.graph if names & {size.name for size in op.needed_sizes()})
    origin = next((op.origins[-1] for op in users), entry.outputs[0].origin)
    return rewriter.appending(entry.graph, (derived_from(origin),))


def _check_bounds(b: Builder, bounds: list[Bound]) -> None:
    sizes, ends = [one.size.dim for one in bounds], [one.end for one in bounds]
    left, right = (sizes, ends) if bounds[0].relation == "<=" else (ends, sizes)
    expected = " and ".join(f"{one.size} {one.relation} {one.end}" for one in bounds)
    b.require_sizes(left=left, relation="<=", right=right, expected=expected, reason=bounds[0].reason)


def _check_comparison(b: Builder, left: Dim, relation: str, right: Dim, condition: Condition) -> None:
    # Each term goes to the side on which it is added, which takes the fewest nodes.
    terms = dims.terms_of(right - left)
    added = sum((dims.product(atom.dim for atom in atoms) * factor for atoms, factor in terms if factor > 0), 0)
    sides = {"left": [added - (right - left)], "right": [added]}
    b.require_sizes(**sides, relation=relation, expected=condition.expression, reason=condition.reason)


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
