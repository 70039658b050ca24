"""Turns the export's dynamic sizes, of the inputs and of results that depend on data, into IR symbols with ranges."""

import keyword
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import zip_longest
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tracemark.converter.fx.graphs import UniqueNames, graphs_of, user_inputs
from tracemark.converter.fx.torch_private import tree_leaves
from tracemark.ir import Dim, Symbol, SymDim, dims
from tracemark.signatures.size_expressions import FUNCTIONS

SIZE_NAMES_KEY = "tracemark.size_names"
"""Under the graph module's `meta["custom"]`: what the user called each symbol, which saving would otherwise lose."""

MINIMUMS_KEY = "tracemark.minimums"
"""In the same place: the lower bound that the user gave each symbol, which its range does not tell from tracing's."""

TRACING_LOWER_BOUND = 2
"""The least value that tracing assumes of a dynamic size, and reports as the start of its range."""

_UNBOUNDED = 2**62


class DimReader:
    """Converts torch's sympy expressions to IR dimensions, given the dimension that each symbol stands for."""

    def __init__(self, symbols: Mapping[sympy.Expr, Dim]) -> None:
        self._known: dict[sympy.Expr, Dim | None] = dict(symbols)

    def size(self, size: int | torch.SymInt) -> Dim | None:
        """Return the size as a dimension, or None if it depends on the data or involves floats."""
        return self.expression(size.node.expr) if isinstance(size, torch.SymInt) else size

    def expression(self, expression: sympy.Expr) -> Dim | None:
        if expression not in self._known:
            self._known[expression] = self._convert(expression)
        return self._known[expression]

    def _convert(self, expression: sympy.Expr) -> Dim | None:
        if expression.is_Integer:
            return int(expression)
        parts = [part for argument in expression.args if (part := self.expression(argument)) is not None]
        if len(parts) < len(expression.args):
            return None
        match type(expression).__name__, parts:
            case "Add", _:
                return sum(parts, start=0)
            case "Mul", _:
                return dims.product(parts)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return dims.product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [dividend, divisor]:
                return dividend // divisor
            case "Mod" | "PythonMod", [dividend, divisor]:
                return dividend % divisor
            case "Min", _:
                return reduce(dims.minimum, parts)
            case "Max", _:
                return reduce(dims.maximum, parts)
        return None


def example_size(size: int | torch.SymInt) -> int | None:
    """Return the value that a size had for the example inputs, or None if it depends on the data."""
    return getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else size


def axis_sizes(program: ExportedProgram, reader: DimReader) -> list[Dim]:
    """Return every dynamic size that an axis has, anywhere in the program."""
    nodes = (node for graph in graphs_of(program) for node in graph.nodes)
    values = (leaf for node in nodes for leaf in tree_leaves(node.meta.get("val")))
    sizes = (reader.size(size) for value in values if isinstance(value, torch.Tensor) for size in value.shape)
    return list(dict.fromkeys(size for size in sizes if isinstance(size, SymDim)))


def size_names(program: ExportedProgram) -> dict[str, str]:
    """Return the names of the `torch.export.Dim` objects behind torch's symbols."""
    names = dict(program.graph_module.meta.get("custom", {}).get(SIZE_NAMES_KEY, {}))
    for node in program.graph.find_nodes(op="placeholder"):
        for _, size in _symbolic_sizes(node):
            given = size.shape_env.source_name_to_debug_name
            for symbol in size.expr.free_symbols:
                for source in size.shape_env.var_to_sources.get(symbol, ()):
                    # A Dim that occurs only inside a derived one is its own source.
                    if (name := given.get(source.name, source.name)).isidentifier():
                        names.setdefault(str(symbol), name)
    return names


def given_minimums(program: ExportedProgram, dynamic_shapes: Sequence[Any] = ()) -> dict[str, int]:
    """Return the lower bounds that the user gave, by symbol. `dynamic_shapes` has an item for each flattened input."""
    minimums = dict(program.graph_module.meta.get("custom", {}).get(MINIMUMS_KEY, {}))
    for one, given in zip_longest(user_inputs(program), dynamic_shapes):
        by_axis = dict(enumerate(given)) if isinstance(given, list | tuple) else given
        for axis, size in _symbolic_sizes(one.node):
            dim = by_axis.get(axis) if isinstance(by_axis, dict) else by_axis
            sources = size.shape_env.var_to_sources.get(size.expr, ())
            if any(source.name in size.shape_env.source_name_to_debug_name for source in sources):
                # The range of a named Dim is the one that it was given.
                lowest = _exported_range(program, size.expr)[0]
            else:
                lowest = getattr(getattr(dim, "root", dim), "min", None) or 0
            if lowest > 0 and len(size.expr.free_symbols) == 1 and (size.expr.is_Symbol or hasattr(dim, "root")):
                name = str(*size.expr.free_symbols)
                minimums[name] = max(int(lowest), minimums.get(name, 0))
    return minimums


def traced_symbols(program: ExportedProgram, inputs: Mapping[Node, str]) -> dict[sympy.Expr, Symbol]:
    """Make a symbol for each size of the named inputs, with the range that tracing assumed."""
    chosen, taken = size_names(program), UniqueNames(FUNCTIONS, ["inf", "nan"])
    sizes = [(name, axis, size) for node, name in inputs.items() for axis, size in _symbolic_sizes(node)]
    symbols: dict[sympy.Expr, Symbol] = {}
    # A size is named after an axis that it is, in preference to one that is derived from it.
    for input_name, axis, size in sorted(sizes, key=lambda found: not found[2].expr.is_Symbol):
        for symbol in sorted(size.expr.free_symbols - symbols.keys(), key=str):
            default = input_name if axis is None else chosen.get(str(symbol), f"{input_name}_dim{axis}")
            lower, upper = _exported_range(program, symbol)
            example = size.shape_env.backed_var_to_val.get(symbol)
            symbols[symbol] = Symbol(
                taken.unique(_identifier(default)),
                lower if axis is None else max(lower, 0),
                upper,
                None if example is None else int(example),
            )
    return symbols


class DataRanges:
    """The ranges of the sizes that are read from data, less the bounds that they owe to tracing.

    Tracing takes a batch to be at least 2. So a model that checks `count >= batch` is exported with a second assertion,
    `count >= 2`, which a batch of 1 need not meet. The model's own is the one that counts.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._widened: set[sympy.Expr] = set()
        self.waived: set[Node] = set()
        """The assertions of bounds that hold only because no input size is 1."""

        relations = _asserted_inequalities(program)
        inputs = [symbol for symbol in program.range_constraints if symbol.is_Symbol and symbol.name.startswith("s")]
        self._inputs = set(inputs)
        traced = {symbol: int(max(_exported_range(program, symbol)[0], 0)) for symbol in inputs}
        smaller = {symbol: 1 if lowest == TRACING_LOWER_BOUND else lowest for symbol, lowest in traced.items()}
        for node, bound in relations.items():
            size, lowest = bound.args
            if bound.rel_op != ">=" or not lowest.is_Integer or lowest < 1:
                continue
            if size.free_symbols <= set(inputs):
                # A size that is checked to equal one of the inputs' is spelled as that.
                is_inherited = _changes(bound, traced, smaller, to=False)
            else:
                is_inherited = size.is_Symbol and _follows(size, lowest, list(relations.values()), traced, smaller)
                if is_inherited:
                    traced[size], smaller[size] = lowest, lowest - 1
            if is_inherited:
                self.waived.add(node)
                self._widened.add(size)

    def of(self, size: sympy.Expr) -> tuple[float, float]:
        lower, upper = _exported_range(self._program, size)
        # One that is checked to equal an input's size is spelled as that.
        return min(lower, 0) if size in self._widened or size in self._inputs else lower, upper


def _exported_range(program: ExportedProgram, symbol: sympy.Expr) -> tuple[float, float]:
    known = program.range_constraints.get(symbol)
    if known is None:
        return -math.inf, math.inf
    lower = int(known.lower) if known.lower.is_Integer and known.lower > -_UNBOUNDED else -math.inf
    return lower, int(known.upper) if known.upper.is_Integer and known.upper < _UNBOUNDED else math.inf


def _symbolic_sizes(node: Node) -> Iterator[tuple[int | None, Any]]:
    """Yield the axis, or None for an int input, and the SymNode of each of a node's dynamic sizes."""
    value = node.meta.get("val")
    sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    return ((axis, size.node) for axis, size in sizes if isinstance(size, torch.SymInt) and size.node.expr.free_symbols)


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


def _asserted_inequalities(program: ExportedProgram) -> dict[Node, Any]:
    found = {}
    for graph in graphs_of(program):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            truth = node.args[0].meta.get("val") if isinstance(node.args[0], Node) else None
            if isinstance(truth, torch.SymBool) and getattr(truth.node.expr, "rel_op", "") in ("<", "<=", ">", ">="):
                found[node] = truth.node.expr
    return found


def _follows(
    size: sympy.Expr, lowest: int, relations: Sequence[Any], traced: Mapping[Any, int], smaller: Mapping[Any, int]
) -> bool:
    """Return whether a relation rules out `lowest - 1` at the traced sizes, and allows it at the smaller ones."""
    below = {size: lowest - 1}
    return any(
        _changes(relation, {**traced, **below}, {**smaller, **below}, to=True)
        for relation in relations
        if size in relation.free_symbols
    )


def _changes(relation: Any, before: Mapping[Any, int], after: Mapping[Any, int], *, to: bool) -> bool:
    with suppress(ZeroDivisionError):
        return bool(relation.subs(before) == (not to) and relation.subs(after) == to)
    return False
