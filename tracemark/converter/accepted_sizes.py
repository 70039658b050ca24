"""The input sizes that a converted program accepts: the export's ranges and guards, less what only tracing needed."""

import ast
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tracemark.converter.fx.interface import UserInput
from tracemark.converter.shapes.conditions import as_size_expression, read_guards
from tracemark.converter.shapes.input_sizes import (
    TRACING_LOWER_BOUND,
    DimReader,
    axis_sizes,
    given_minimums,
    traced_symbols,
)
from tracemark.errors import ConversionError
from tracemark.ir import Dim, Shape, Symbol, dims
from tracemark.signatures.signature import Condition

CONDITIONS_KEY = "tracemark.conditions"
"""Under the program's `meta["custom"]`: conditions on torch's symbols that its guards lack, each with its reason."""


@dataclass(frozen=True, slots=True)
class AcceptedSizes:
    by_torch_name: dict[str, Symbol]
    """Each input size, with the range that users may run, under the name of torch's symbol."""
    reader: DimReader
    as_traced: dict[Symbol, Dim]
    """Each size's twin, which has the narrower range that tracing assumed."""
    conditions: dict[str, Condition]


def input_shape(sizes: DimReader, example: torch.Tensor) -> Shape:
    shape = tuple(dim for size in example.shape if (dim := sizes.size(size)) is not None)
    if len(shape) < example.ndim:
        raise ConversionError(f"the input shape {tuple(example.shape)} cannot be expressed in whole-number arithmetic")
    return shape


def _sizes_of(sizes: DimReader, example: Any) -> Shape | Dim | None:
    return input_shape(sizes, example) if isinstance(example, torch.Tensor) else sizes.size(example)


def read_sizes(program: ExportedProgram, inputs: Sequence[UserInput], names: Mapping[Node, str]) -> AcceptedSizes:
    symbols = traced_symbols(program, names)
    traced = DimReader({expression: symbol.dim for expression, symbol in symbols.items()})
    shapes = {one.keys: None if one.is_baked_in else _sizes_of(traced, one.node.meta["val"]) for one in inputs}
    axes = cache(partial(axis_sizes, program, traced))
    guards = read_guards(program._guards_code, shapes, list(symbols.values()), axes)
    widest = _without_tracing_bounds(list(symbols.values()), [margin for one in guards for margin in one.margins])
    minimums = given_minimums(program)
    accepted = {
        str(key): replace(widest[one], lower=max(widest[one].lower, minimums.get(str(key), -math.inf)))
        for key, one in symbols.items()
    }
    # A guard stays even where a range implies it, since an ONNX file may leave a range unchecked.
    widen: dict[Symbol, Dim] = {one: replace(one, lower=min(one.lower, 0), upper=math.inf).dim for one in widest}
    reasons = {
        guard.expression: "the export relies on it"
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


def _without_tracing_bounds(symbols: list[Symbol], relations: list[Dim]) -> dict[Symbol, Symbol]:
    """Each symbol with the range that users may run, given the dimensions that the guards keep at 0 or above.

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
