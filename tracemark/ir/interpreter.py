"""Runs IR on torch tensors, through the same `evaluate` rules that constant folding uses."""

from collections import ChainMap
from collections.abc import Callable, Generator, MutableMapping, Sequence
from functools import partial
from typing import TypeAlias

import torch

from tracemark.debuginfo.locations import Origin
from tracemark.errors import ExecutionError, IRError
from tracemark.ir import dims
from tracemark.ir.attributes import Attributes, map_dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import OpDef, as_tuple
from tracemark.ir.dims import Dim, Symbol
from tracemark.ir.graph import Graph, Op, Value
from tracemark.ir.types import TensorType

Tensors = tuple[torch.Tensor, ...]

Hook: TypeAlias = Callable[[Op, Tensors, Callable[..., Tensors]], Tensors]
"""A function that returns an op's results, given the op, its operands, and the function that usually computes them."""

_Environment: TypeAlias = MutableMapping[Value, torch.Tensor]


def _as_defined(op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
    return compute(*operands)


def run(graph: Graph, inputs: Sequence[torch.Tensor], hook: Hook = _as_defined) -> Tensors:
    """Run the graph and return its results. Every tensor on the way is checked against its type in the IR."""
    return _run(graph, hook, {}, {}, *inputs)


def steps(
    graph: Graph, inputs: Sequence[torch.Tensor], hook: Hook = _as_defined
) -> Generator[tuple[Op, Tensors], None, Tensors]:
    """Run the graph like `run`, yielding each op outside a region with its results."""
    return _steps(graph, hook, {}, {}, inputs)


def evaluate(
    definition: OpDef, attributes: Attributes, origins: tuple[Origin, ...], *operands: torch.Tensor
) -> Tensors:
    """Compute one op that has no regions, from attributes that hold no symbolic size."""
    if definition.evaluate:
        return as_tuple(definition.evaluate(*operands, **attributes))
    assert definition.decompose is not None
    return evaluate_built(partial(definition.decompose, **attributes), origins, operands)


def evaluate_built(
    build: Callable[..., object], origins: tuple[Origin, ...], operands: Tensors, hook: Hook = _as_defined
) -> Tensors:
    """Compute the ops that `build(builder, *values)` makes, on these operands."""
    graph = Builder(Graph(), origins).region(map(TensorType.of, operands), lambda *given: as_tuple(build(*given)))
    return run(graph, operands, hook)


def _run(graph: Graph, hook: Hook, outer: _Environment, sizes: dict[Symbol, Dim], *inputs: torch.Tensor) -> Tensors:
    running = _steps(graph, hook, outer, sizes, inputs)
    while True:
        try:
            next(running)
        except StopIteration as end:
            results: Tensors = end.value
            return results


def _steps(
    graph: Graph, hook: Hook, outer: _Environment, outer_sizes: dict[Symbol, Dim], inputs: Sequence[torch.Tensor]
) -> Generator[tuple[Op, Tensors], None, Tensors]:
    own: dict[Value, torch.Tensor] = {}
    tensors, sizes, spent = ChainMap(own, outer), dict(outer_sizes), last_reads(graph)
    _define(graph.arguments, inputs, tensors, sizes)
    for op in graph:
        try:
            results = _run_op(op, hook, tensors, sizes)
            if op.kind == "bind_size":
                sizes[op.binds[0]] = int(results[0])
            _define(op.results, results, tensors, sizes)
        except (RuntimeError, IndexError) as error:
            raise ExecutionError(f"{op.kind} at {op.origins[-1]} failed: {error}") from error
        except IRError as error:
            raise IRError(f"{op}: {error}") from None
        yield op, results
        for value in spent.get(op, ()):
            own.pop(value, None)
    return tuple(tensors[result] for result in graph.results)


def last_reads(graph: Graph) -> dict[Op, list[Value]]:
    """Map each op to the values that nothing needs once it has run."""
    last: dict[Value, Op] = {}
    for op in graph:
        last.update(dict.fromkeys((*op.reads(), *op.results), op))
    spent: dict[Op, list[Value]] = {}
    for value in last.keys() - set(graph.results):
        spent.setdefault(last[value], []).append(value)
    return spent


def _run_op(op: Op, hook: Hook, tensors: _Environment, sizes: dict[Symbol, Dim]) -> Tensors:
    resolve: Callable[[Dim], Dim] = partial(dims.substitute, values=sizes)
    attributes = {name: map_dims(value, resolve) for name, value in op.attributes.items() if name != "binds"}
    if op.regions:
        attributes["regions"] = tuple(partial(_run, region, hook, tensors, sizes) for region in op.regions)
    operands = tuple(tensors[operand] for operand in op.operands)
    return hook(op, operands, partial(evaluate, op.definition, attributes, op.origins))


def _define(
    values: Sequence[Value], results: Sequence[torch.Tensor], tensors: _Environment, sizes: dict[Symbol, Dim]
) -> None:
    if len(values) != len(results):
        raise IRError(f"expected {len(values)} tensors, got {len(results)}")
    for value, tensor in zip(values, results, strict=True):
        for dim, size in zip(value.shape, tensor.shape, strict=False):
            if (linear := dims.solve(dim)) and linear[0] not in sizes:
                symbol, scale, offset = linear
                sizes[symbol] = (size - offset) // scale
    # A size such as `past + length` can come before the tensors that give its symbols.
    for value, tensor in zip(values, results, strict=True):
        if map_dims(value.type, partial(dims.substitute, values=sizes)) != TensorType.of(tensor):
            raise IRError(f"a tensor of type {value.type} turned out to be {TensorType.of(tensor)}")
        tensors[value] = tensor
