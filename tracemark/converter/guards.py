"""Turns the guards that the export recorded on its inputs' sizes into conditions that the runtime checks."""

import ast
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracemark.errors import TracemarkWarning
from tracemark.formats import size_expressions
from tracemark.ir import Dim, Shape, Symbol, dims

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
        if not _rules_out_overflow(expression) and (relaxed := _allowing_ones(expression, sizes)):
            guards.append(Guard(relaxed, _margins(expression, sizes)))
    return guards


def _rules_out_overflow(guard: ast.expr) -> bool:
    """Some operators check that their arithmetic fits in int64, against a bound that itself may not."""
    numbers = (node.value for node in ast.walk(guard) if isinstance(node, ast.Constant))
    return any(isinstance(number, int) and number >= 2**63 for number in numbers)


def _allowing_ones(guard: ast.expr, sizes: Mapping[str, Dim]) -> str | None:
    """The guard's text, less what it says only because tracing takes no size to be 1 when it chooses strides.

    That shows as `length // 2 != 1`, which is dropped, or as `batch * length != length`, waived for a batch of 1.
    """
    text = ast.unparse(guard)
    if not (isinstance(guard, ast.Compare) and isinstance(guard.ops[0], ast.NotEq)):
        return text
    left, right = (dims.from_syntax(side, sizes) for side in (guard.left, *guard.comparators))
    if left is None or right is None:
        return text
    if right == 1 and dims.grows_with_its_sizes(left):
        return None
    names = sorted(size_expressions.names_in(guard))
    difference = ast.BinOp(guard.left, ast.Sub(), guard.comparators[0])
    ones = [name for name in names if len(names) > 1 and dims.from_syntax(difference, {**sizes, name: 1}) == 0]
    return " or ".join([*(f"{name} == 1" for name in ones), text])


def _margins(expression: ast.expr, sizes: Mapping[str, Dim]) -> tuple[Dim, ...]:
    if not isinstance(expression, ast.Compare):
        return ()
    left, right = (dims.from_syntax(side, sizes) for side in (expression.left, *expression.comparators))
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
