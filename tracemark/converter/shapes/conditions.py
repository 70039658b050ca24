"""Turns the export's ranges and guards into the conditions that a converted program checks of its input sizes.

A *guard* is an assumption about sizes that torch recorded while tracing. Those that come only from its taking every
dynamic size to be at least 2 are left out, so that batches of 1 and empty caches are accepted.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tracemark.converter.fx.graphs import UserInput
from tracemark.converter.fx.torch_private import guards_of
from tracemark.converter.shapes.input_sizes import (
    TRACING_LOWER_BOUND,
    DimReader,
    axis_sizes,
    given_minimums,
    traced_symbols,
)
from tracemark.errors import ConversionError, warn
from tracemark.ir import Dim, Shape, Symbol, dims
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition

_RENAMED_FUNCTIONS = {"sym_float": "float", "sym_int": "trunc", "sym_max": "max", "sym_min": "min", "_sym_sqrt": "sqrt"}

_InputSizes = Mapping[tuple[str, ...], Shape | Dim | None]
"""Under each input's keys: a tensor's shape, an int input's size, or None for a constant."""

CONDITIONS_KEY = "tracemark.conditions"
"""Under the program's `meta["custom"]`: conditions on torch's symbols that its guards lack, each with its reason."""
GUARD_PLACES_KEY = "tracemark.guard_places"
"""In the same place: the file and line behind each guard."""


@dataclass(frozen=True, slots=True)
class AcceptedSizes:
    """The input sizes that a converted program accepts."""

    by_torch_name: dict[str, Symbol]
    """Each input size, with the range that users may run, under the name of torch's symbol."""
    reader: DimReader
    as_traced: dict[Symbol, Dim]
    """Each size's twin, which has the narrower range that tracing assumed."""
    conditions: dict[str, Condition]


def read_sizes(program: ExportedProgram, inputs: Sequence[UserInput], names: Mapping[Node, str]) -> AcceptedSizes:
    """Work out the sizes that a program accepts, given its inputs and the names of those that are not baked in."""
    symbols = traced_symbols(program, names)
    traced = DimReader({expression: symbol.dim for expression, symbol in symbols.items()})
    shapes = {one.keys: None if one.is_baked_in else _sizes_of(traced, one.node.meta["val"]) for one in inputs}
    axes = cache(partial(axis_sizes, program, traced))
    guards = _read_guards(guards_of(program), shapes, list(symbols.values()), axes)
    widest = _without_tracing_bounds(list(symbols.values()), [margin for one in guards for margin in one.margins])
    minimums = given_minimums(program)
    accepted = {
        str(key): replace(widest[one], lower=max(widest[one].lower, minimums.get(str(key), -math.inf)))
        for key, one in symbols.items()
    }
    # A guard stays even where a range implies it, since an ONNX file may leave a range unchecked.
    widen: dict[Symbol, Dim] = {one: replace(one, lower=min(one.lower, 0), upper=math.inf).dim for one in widest}
    places = program.graph_module.meta.get("custom", {}).get(GUARD_PLACES_KEY, {})
    reasons = {
        guard.expression: f"{places.get(guard.source, 'the export')} relies on it"
        for guard in guards
        if not guard.margins or not all(dims.at_most(0, dims.substitute(margin, widen)) for margin in guard.margins)
    }
    own_names = {name: symbol.name for name, symbol in accepted.items()}
    for source, reason in program.graph_module.meta.get("custom", {}).get(CONDITIONS_KEY, {}).items():
        reasons[ast.unparse(as_size_expression(source, own_names))] = reason
    return AcceptedSizes(
        accepted,
        DimReader({key: accepted[str(key)].dim for key in symbols}),
        {accepted[str(key)]: symbol.dim for key, symbol in symbols.items()},
        {expression: Condition(expression, reason) for expression, reason in reasons.items()},
    )


def input_shape(sizes: DimReader, example: torch.Tensor) -> Shape:
    shape = tuple(dim for size in example.shape if (dim := sizes.size(size)) is not None)
    if len(shape) < example.ndim:
        raise ConversionError(f"the input shape {tuple(example.shape)} cannot be expressed in whole-number arithmetic")
    return shape


def as_size_expression(source: str, names: Mapping[str, str] | None = None) -> ast.expr:
    """Parse an expression as torch prints it, with other `names` for its symbols."""
    expression: ast.expr = _SizeNamer({}).visit(size_expressions.parse(source))
    for node in ast.walk(expression):
        if isinstance(node, ast.Name) and names:
            node.id = names.get(node.id, node.id)
    return expression


def _sizes_of(sizes: DimReader, example: Any) -> Shape | Dim | None:
    return input_shape(sizes, example) if isinstance(example, torch.Tensor) else sizes.size(example)


def _without_tracing_bounds(symbols: list[Symbol], relations: list[Dim]) -> dict[Symbol, Symbol]:
    """Give each symbol the range that users may run, given the dimensions that the guards keep at 0 or above.

    Batches of 1 and empty caches work although tracing rules them out. So does a mask shorter than 4 whose length is
    tied to a sum of two such sizes: its bound is what the relation gives when the others are 2.
    """
    lowest: dict[Symbol, Dim] = {symbol: int(symbol.lower) for symbol in symbols if math.isfinite(symbol.lower)}
    assumed = {symbol for symbol in symbols if symbol.lower == TRACING_LOWER_BOUND}
    for relation in relations:
        # A relation that divides by 0 at the lowest sizes is not what set their bounds.
        with suppress(ZeroDivisionError):
            if dims.substitute(relation, lowest) == 0 and dims.symbols(relation) & assumed:
                rising = (one for one in dims.symbols(relation) if dims.at_most(1, _step(relation, one, lowest)))
                assumed.update(rising)
    return {symbol: replace(symbol, lower=0) if symbol in assumed else symbol for symbol in symbols}


def _step(relation: Dim, symbol: Symbol, lowest: Mapping[Symbol, Dim]) -> Dim:
    return dims.substitute(relation, {**lowest, symbol: lowest[symbol] + 1}) if symbol in lowest else 0


@dataclass(frozen=True, slots=True)
class _Guard:
    source: str
    expression: str
    margins: tuple[Dim, ...]
    """Sizes that are all at least 0 exactly when the guard holds. It is empty if the guard has no such form."""


def _read_guards(
    sources: Sequence[str], inputs: _InputSizes, symbols: Sequence[Symbol], axes: Callable[[], Sequence[Dim]]
) -> list[_Guard]:
    """Rewrite torch's guards in terms of the symbols, without those that say nothing about sizes."""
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
            warn(f"the export assumed {source} of something that is not an input, so it is not checked")
            continue
        except ValueError as error:
            raise ConversionError(f"the export holds only when {source}, which cannot be checked: {error}") from error
        if not _rules_out_overflow(expression) and (relaxed := _allowing_ones(expression, sizes, axes)):
            guards.append(_Guard(source, relaxed, _margins(expression, sizes)))
    return guards


def _rules_out_overflow(guard: ast.expr) -> bool:
    # Some operators check that their arithmetic fits in int64, against a bound that itself may not.
    numbers = (node.value for node in ast.walk(guard) if isinstance(node, ast.Constant))
    return any(isinstance(number, int) and number >= 2**63 for number in numbers)


def _allowing_ones(guard: ast.expr, sizes: Mapping[str, Dim], axes: Callable[[], Sequence[Dim]]) -> str | None:
    """Return the guard's text, less what it says only because tracing takes no size to be 1 when it chooses strides.

    That shows as `length // 2 != 1` for an axis of that size, which is dropped, or as `batch * length != length`, which
    is waived for a batch of 1.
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

    def __init__(self, inputs: _InputSizes) -> None:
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
