"""Turns the guards that the export recorded on its inputs' sizes into conditions that the runtime checks."""

import ast
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracemark.errors import ConversionError, TracemarkWarning
from tracemark.ir import Dim, Shape, Symbol, dims
from tracemark.signatures import size_expressions

_RENAMED_FUNCTIONS = {"sym_float": "float", "sym_int": "trunc", "sym_max": "max", "sym_min": "min", "_sym_sqrt": "sqrt"}


@dataclass(frozen=True, slots=True)
class Guard:
    expression: str
    margins: tuple[Dim, ...]
    """When not empty, the guard holds exactly when all of these are at least 0."""


Inputs = Mapping[tuple[str, ...], Shape | Dim | None]
"""Under each input's keys: a tensor's shape, an int input's size, or None for a constant."""


def read_guards(
    sources: Sequence[str], inputs: Inputs, symbols: Sequence[Symbol], axes: Callable[[], Sequence[Dim]]
) -> list[Guard]:
    sizes, guards = {symbol.name: symbol.dim for symbol in symbols}, []
    seen: set[str] = set()
    for source in sources:
        try:
            expression = _SizeNamer(inputs).visit(size_expressions.parse(source))
            # Inputs that share a size, as the layers of a cache do, repeat each guard on it.
            if (text := ast.unparse(expression)) in seen:
                continue
            seen.add(text)
            size_expressions.formula(expression)
        except _NotAboutSizes:
            continue
        except LookupError:
            message = f"the export assumed {source} of something that is not an input, so it is not checked"
            warnings.warn(message, TracemarkWarning, stacklevel=2)
            continue
        except ValueError as error:
            raise ConversionError(f"the export holds only when {source}, which cannot be checked: {error}") from error
        if not _rules_out_overflow(expression) and (relaxed := _allowing_ones(expression, sizes, axes)):
            guards.append(Guard(relaxed, _margins(expression, sizes)))
    return guards


def as_size_expression(source: str, names: Mapping[str, str] | None = None) -> ast.expr:
    """Parse an expression as torch prints it, with other `names` for its symbols."""
    expression: ast.expr = _SizeNamer({}).visit(size_expressions.parse(source))
    for node in ast.walk(expression):
        if isinstance(node, ast.Name) and names:
            node.id = names.get(node.id, node.id)
    return expression


def _rules_out_overflow(guard: ast.expr) -> bool:
    """Some operators check that their arithmetic fits in int64, against a bound that itself may not."""
    numbers = (node.value for node in ast.walk(guard) if isinstance(node, ast.Constant))
    return any(isinstance(number, int) and number >= 2**63 for number in numbers)


def _allowing_ones(guard: ast.expr, sizes: Mapping[str, Dim], axes: Callable[[], Sequence[Dim]]) -> str | None:
    """The guard's text, less what it says only because tracing takes no size to be 1 when it chooses strides.

    That shows as `length // 2 != 1` for an axis of that size, which is dropped, or as `batch * length != length`,
    which is waived for a batch of 1.
    """
    text = ast.unparse(guard)
    if not (isinstance(guard, ast.Compare) and isinstance(guard.ops[0], ast.NotEq)):
        return text
    left, right = (dims.from_syntax(side, sizes) for side in (guard.left, *guard.comparators))
    if left is None or right is None:
        return text
    if right == 1 and dims.grows_with_its_sizes(left) and _is_product_of(axes(), left):
        return None
    names = sorted(size_expressions.names_in(guard))
    difference = ast.BinOp(guard.left, ast.Sub(), guard.comparators[0])
    ones = [name for name in names if len(names) > 1 and dims.from_syntax(difference, {**sizes, name: 1}) == 0]
    return " or ".join([*(f"{name} == 1" for name in ones), text])


def _is_product_of(factors: Sequence[Dim], dim: Dim) -> bool:
    quotients = (dims.exact_quotient(dim, factor) for factor in factors)
    return dim == 1 or any(_is_product_of(factors, rest) for rest in quotients if rest is not None)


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

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                shape = self._input(tensor)
                if not isinstance(shape, tuple):
                    raise LookupError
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
        # An argument taken through *args is named with its position, and one through **kwargs by its key alone.
        paths = [tuple(keys), ("_".join(keys[:2]), *keys[2:]), tuple(keys[1:])]
        if keys[:1] == ["flat_args"] and len(keys) == 2:
            paths.insert(2, list(self._inputs)[int(keys[1])])
        for path in paths:
            if path in self._inputs:
                if (found := self._inputs[path]) is None:
                    raise _NotAboutSizes
                return found
        raise LookupError
