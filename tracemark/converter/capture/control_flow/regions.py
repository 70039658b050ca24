"""What branches and loops share: tracing a region, passing Python values as tensors, and carrying writes out of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tracemark.converter.capture.tracing.graphs import Region
from tracemark.converter.capture.tracing.numbers import as_scalar
from tracemark.converter.capture.tracing.tracer import Tracer
from tracemark.converter.fx.torch_private import FakeTensor, storage_id
from tracemark.converter.shapes.input_sizes import example_size
from tracemark.ir.types import dtype_name

UNUSED: Any = type("Unused", (), {})()
"""Stands for a value on a path that never reads it, such as a variable's after `return`."""

_NUMBERS: dict[torch.dtype, tuple[type, ...]] = {
    torch.bool: (bool, torch.SymBool),
    torch.int64: (int, torch.SymInt),
    torch.float64: (float, torch.SymFloat),
}


class Mismatch(Exception):
    """Two paths leave values that no single value of a graph can stand for. The message completes "it is ..."."""

    @staticmethod
    def between(first: Any, second: Any) -> "Mismatch":
        one, other = _described(first), _described(second)
        return Mismatch(f"{one} on one path and {'a different one' if other == one else other} on another")


@contextmanager
def tracing_in(tracer: Tracer, region: Region, without_example: object = None) -> Iterator[None]:
    """Trace into a region, and keep what is learnt there from being relied on outside.

    `without_example` is the region's site if the example cannot stand for it, as for all the steps of a loop.
    """
    fakes, assumptions = tracer.fakes, tracer.assumptions
    remembered, assertions = dict(fakes.remembered), assumptions.num_deferred_runtime_asserts
    fakes.forget_values()
    outside, tracer.without_example = tracer.without_example, without_example or tracer.without_example
    try:
        with tracer.builder.inside(region), assumptions.scope():
            yield
    finally:
        tracer.without_example = outside
        fakes.forget_values()
        fakes.forget_measurements()
        if assumptions.num_deferred_runtime_asserts > assertions:
            fakes.remembered = remembered


def number_dtype(value: Any) -> torch.dtype | None:
    """Return the dtype in which a Python number enters or leaves a region, or None for anything else."""
    return next((dtype for dtype, types in _NUMBERS.items() if type(value) in types), None)


def as_result(value: Any) -> Tensor:
    """Return a contiguous tensor of its own for a tensor or a number, as torch wants of a region's results."""
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    return as_scalar(value, number_dtype(value))


def written_from_outside(tracer: Tracer, regions: Sequence[Region]) -> list[FakeTensor]:
    """Return the tensors from outside that the regions write to in place."""
    storages = set().union(*(region.written for region in regions))
    found: dict[int, FakeTensor] = {}
    for node in (one for region in regions for one in region.outer_nodes()):
        tensor = tracer.builder.tensor_of.get(node)
        if tensor is None or tensor.layout != torch.strided or storage_id(tensor) not in storages:
            continue
        if found.setdefault(storage_id(tensor), tensor) is not tensor:
            raise Mismatch("written to in place through one view, and used through another")
    return list(found.values())


def operands_of(tracer: Tracer, regions: Sequence[Region], but: Sequence[Tensor] = ()) -> list[Node]:
    """Return what the regions read from outside, `but` for some tensors that they get in another way."""
    excluded = {id(tensor) for tensor in but}
    nodes = dict.fromkeys(node for region in regions for node in region.outer_nodes())
    return [node for node in nodes if id(tracer.builder.tensor_of.get(node)) not in excluded]


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        sizes = ", ".join(str(example_size(size) or "?") for size in value.shape)
        return f"a {dtype_name(value.dtype)} tensor of shape [{sizes}]"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    return repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
