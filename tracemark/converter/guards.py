"""Turns the guards that the export recorded on its inputs' sizes into conditions that the runtime checks."""

import ast
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracemark.errors import TracemarkWarning
from tracemark.formats import size_expressions
from tracemark.ir import Dim, Shape, Symbol, dims

_DIM_FUNCTIONS = {"min": dims.minimum, "max": dims.maximum}
_RENAMED_FUNCTIONS = {"sym_float": "float", "sym_int": "trunc", "sym_max": "max", "sym_min": "min", "_sym_sqrt": "sqrt"}


@dataclass(frozen=True, slots=True)
class Guard:
    expression: str
    margins: tuple[Dim, ...]
    """When not empty, the guard holds exactly when all of these are at least 0."""


def read_guards(
    sources: Sequence[str], inputs: Mapping[str, Shape | Dim | None], symbols: Sequence[Symbol]
) -> list[Guard]:
    """`inputs` has, under each path, a tensor's shape, an int input's size, or None for a constant."""
    sizes, guards = {symbol.name: symbol.dim for symbol in symbols}, []
    for source in sources:
        try:
            expression = _SizeNamer(inputs).visit(size_expressions.parse(source))
            size_expressions.formula(expression)
        except _NotAboutSizes:
            continue
        except ValueError:
            warnings.warn(
                f"the export assumed {source}, which cannot be checked when the model runs", TracemarkWarning, 2
            )
            continue
        if not _only_rules_out_one(expression, sizes):
            guards.append(Guard(ast.unparse(expression), _margins(expression, sizes)))
    return guards


def _only_rules_out_one(guard: ast.expr, sizes: Mapping[str, Dim]) -> bool:
    """Tracing asks whether a size is 1 to choose strides, also as `n * m != m`, just as it assumes an input's is not."""
    match guard:
        case ast.Compare(ops=[ast.NotEq()], comparators=[ast.Constant(1)]):
            return True
        case ast.Compare(left, [ast.NotEq()], [right]):
            a, b = _dim(left, sizes), _dim(right, sizes)
            return (
                any(a == b * size or b == a * size for size in sizes.values())
                if a is not None and b is not None
                else False
            )
    return False


def _dim(expression: ast.expr, sizes: Mapping[str, Dim]) -> Dim | None:
    try:
        value = size_expressions.formula(expression, _DIM_FUNCTIONS)(sizes)
    except (TypeError, ValueError, AttributeError, ArithmeticError):
        return None
    return value if isinstance(value, Dim) else None


def _margins(expression: ast.expr, sizes: Mapping[str, Dim]) -> tuple[Dim, ...]:
    if not isinstance(expression, ast.Compare):
        return ()
    left, right = _dim(expression.left, sizes), _dim(expression.comparators[0], sizes)
    if left is None or right is None:
        return ()
    excess = left - right
    by_relation: dict[type, tuple[Dim, ...]] = {
        ast.GtE: (excess,),
        ast.Gt: (excess - 1,),
        ast.LtE: (-excess,),
        ast.Lt: (-excess - 1,),
        ast.Eq: (excess, -excess),
    }
    return by_relation.get(type(expression.ops[0]), ())


class _NotAboutSizes(Exception):
    """The guard is about a baked-in constant or a memory layout, neither of which an artifact has."""


class _SizeNamer(ast.NodeTransformer):
    """Rewrites `L['x'].size()[0]` as the name of that size."""

    def __init__(self, inputs: Mapping[str, Shape | Dim | None]) -> None:
        self._inputs = inputs

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                shape = self._input(tensor)
                if not isinstance(shape, tuple):
                    raise ValueError("not a tensor")
                return size_expressions.parse(str(shape[axis]))
            case ast.Call(ast.Attribute(_, "stride" | "storage_offset")):
                raise _NotAboutSizes
            case ast.Call(ast.Attribute(ast.Name("math" | "torch"), function), arguments):
                name = ast.Name(_RENAMED_FUNCTIONS.get(function, function))
                return ast.Call(name, [self.visit(argument) for argument in arguments], [])
            case ast.Subscript() | ast.Attribute():
                return size_expressions.parse(str(self._input(node)))
        return self.generic_visit(node)

    def _input(self, node: ast.expr) -> Shape | Dim:
        keys: list[str] = []
        while isinstance(node, ast.Subscript | ast.Attribute):
            keys.insert(0, node.attr if isinstance(node, ast.Attribute) else str(ast.literal_eval(node.slice)))
            node = node.value
        if keys[:1] == ["flat_args"] and len(keys) == 2 and "_".join(keys) not in self._inputs:
            keys = [list(self._inputs)[int(keys[1])]]
        # An argument taken through **kwargs is named by its key alone.
        for path in ("_".join(keys), "_".join(keys[1:])):
            if path in self._inputs:
                if (found := self._inputs[path]) is None:
                    raise _NotAboutSizes
                return found
        raise ValueError("not an input")
