"""Runs IR on torch tensors, through the same `evaluate` rules that constant folding uses."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial

import torch

from tracemark.errors import ExecutionError, IRError
from tracemark.formats.locations import Origin
from tracemark.ir import dims
from tracemark.ir.attributes import Attributes, map_dims
from tracemark.ir.builder import Builder
from tracemark.ir.definition import OpDef, as_tuple
from tracemark.ir.dims import Dim, Symbol
from tracemark.ir.graph import Graph, Op, Value
from tracemark.ir.types import TensorType

Tensors = tuple[torch.Tensor, ...]


def run(graph: Graph, inputs: Sequence[torch.Tensor]) -> Tensors:
    """The graph's results. Every tensor on the way is checked against the type the IR gives it."""
    with torch.no_grad():
        return _run(graph, {}, {}, *inputs)


def evaluate(
    definition: OpDef, attributes: Attributes, origins: tuple[Origin, ...], *operands: torch.Tensor
) -> Tensors:
    """One op without regions, given attributes that hold no symbolic size."""
    if definition.evaluate:
        return as_tuple(definition.evaluate(*operands, **attributes))
    assert definition.decompose is not None
    decompose = partial(definition.decompose, **attributes)
    graph = Builder(Graph(), origins).region(map(TensorType.of, operands), lambda *given: as_tuple(decompose(*given)))
    return run(graph, operands)


def _run(
    graph: Graph, outer: MutableMapping[Value, torch.Tensor], outer_sizes: dict[Symbol, Dim], *inputs: torch.Tensor
) -> Tensors:
    tensors: MutableMapping[Value, torch.Tensor] = ChainMap({}, outer)
    sizes = dict(outer_sizes)
    _define(graph.arguments, inputs, tensors, sizes)
    for op in graph:
        try:
            results = _run_op(op, tensors, sizes)
            if op.kind == "bind_size":
                sizes[op.binds[0]] = int(results[0])
            _define(op.results, results, tensors, sizes)
        except (RuntimeError, IndexError) as error:
            raise ExecutionError(f"{op.kind} at {op.origins[-1]} failed: {error}") from error
        except IRError as error:
            raise IRError(f"{op}: {error}") from None
    return tuple(tensors[result] for result in graph.results)


def _run_op(op: Op, tensors: MutableMapping[Value, torch.Tensor], sizes: dict[Symbol, Dim]) -> Tensors:
    resolve: Callable[[Dim], Dim] = partial(dims.substitute, values=sizes)
    attributes = {name: map_dims(value, resolve) for name, value in op.attributes.items() if name != "binds"}
    if op.regions:
        attributes["regions"] = tuple(partial(_run, region, tensors, sizes) for region in op.regions)
    return evaluate(op.definition, attributes, op.origins, *(tensors[operand] for operand in op.operands))


def _define(
    values: Sequence[Value],
    results: Sequence[torch.Tensor],
    tensors: MutableMapping[Value, torch.Tensor],
    sizes: dict[Symbol, Dim],
) -> None:
    if len(values) != len(results):
        raise IRError(f"expected {len(values)} tensors, got {len(results)}")
    for value, tensor in zip(values, results, strict=True):
        for dim, size in zip(value.shape, tensor.shape, strict=False):
            if (linear := dims.solve(dim)) and linear[0] not in sizes:
                symbol, scale, offset = linear
                sizes[symbol] = (size - offset) // scale
        if map_dims(value.type, partial(dims.substitute, values=sizes)) != TensorType.of(tensor):
            raise IRError(f"a tensor of type {value.type} turned out to be {TensorType.of(tensor)}")
        tensors[value] = tensor
