"""The input sizes that a converted program accepts: the export's ranges and guards, less what only tracing needed."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tracemark.converter.guards import read_guards
from tracemark.converter.input_sizes import TRACING_LOWER_BOUND, DimReader, axis_sizes, traced_symbols
from tracemark.converter.interface import UserInput
from tracemark.errors import ConversionError
from tracemark.formats.signature import Condition
from tracemark.ir import Dim, Shape, Symbol, dims


def input_shape(sizes: DimReader, example: torch.Tensor) -> Shape:
    shape = tuple(dim for size in example.shape if (dim := sizes.size(size)) is not None)
    if len(shape) < example.ndim:
        raise ConversionError(f"the input shape {tuple(example.shape)} cannot be expressed in whole-number arithmetic")
    return shape


def _sizes_of(sizes: DimReader, example: Any) -> Shape | Dim | None:
    return input_shape(sizes, example) if isinstance(example, torch.Tensor) else sizes.size(example)


def read_sizes(
    program: ExportedProgram, inputs: Sequence[UserInput], names: Mapping[Node, str]
) -> tuple[DimReader, dict[Symbol, Dim], dict[str, Condition]]:
    """A reader of the program's sizes, each symbol's twin as traced, and the conditions that its guards impose."""
    symbols = traced_symbols(program, names)
    traced = DimReader({expression: symbol.dim for expression, symbol in symbols.items()})
    shapes = {one.keys: None if one.is_baked_in else _sizes_of(traced, one.node.meta["val"]) for one in inputs}
    sources = getattr(program, "_guards_code", None) or ()
    guards = read_guards(sources, shapes, list(symbols.values()), cache(partial(axis_sizes, program, traced)))
    accepted = _without_tracing_bounds(list(symbols.values()), [margin for one in guards for margin in one.margins])
    # A guard stays even where a range implies it, since an ONNX file checks only the guards.
    widen: dict[Symbol, Dim] = {one: replace(one, lower=min(one.lower, 0), upper=math.inf).dim for one in accepted}
    conditions = {
        guard.expression: Condition(guard.expression, "the export relies on it")
        for guard in guards
        if not guard.margins or not all(dims.at_most(0, dims.substitute(margin, widen)) for margin in guard.margins)
    }
    reader = DimReader({expression: accepted[symbol].dim for expression, symbol in symbols.items()})
    return reader, {wider: symbol.dim for symbol, wider in accepted.items()}, conditions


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
