"""Builds ops at a point in a graph, giving each the builder's current origins."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

import torch

from tracemark.debuginfo.locations import Origin
from tracemark.ir import dims
from tracemark.ir.attributes import frozen
from tracemark.ir.constants import Constant, Number, Stored, scalar_constant
from tracemark.ir.definition import DEFINITIONS, lookup
from tracemark.ir.dims import Dim, SymDim
from tracemark.ir.graph import Graph, Op, Value
from tracemark.ir.types import TensorType, with_axis_replaced

Operand: TypeAlias = Value | SymDim | Number


class Builder:
    """Adds ops to a graph, before the op `before` or else at the end.

    Any op is a method, which returns the result or a tuple of several: `b.add(x, 1)`, `b.softmax(x, axis=1)`.
    A number or a size among the operands takes the dtype of the last tensor operand, and a None is left out.
    The methods spelled out below skip the op when it would change nothing.
    """

    def __init__(self, graph: Graph, origins: tuple[Origin, ...] = (), before: Op | None = None) -> None:
        self.graph = graph
        self.origins = origins
        self.before = before

    def build(self, kind: str, *operands: Operand | None, regions: Sequence[Graph] = (), **attributes: Any) -> Op:
        given = [operand for operand in operands if operand is not None]
        values = [operand for operand in given if isinstance(operand, Value)]
        if len(values) < len(given):
            values = [
                self.tensor(operand, values[-1].dtype) if not isinstance(operand, Value) else operand
                for operand in given
            ]
        attributes = {name: frozen(value) for name, value in attributes.items()}
        op = Op(lookup(kind), values, attributes, self.origins, tuple(regions))
        self.graph.insert(op, self.before)
        return op

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind not in DEFINITIONS:
            raise AttributeError(f"there is no op named {kind!r}")

        def build(*operands: Operand | None, **attributes: Any) -> Value | tuple[Value, ...]:
            results = self.build(kind, *operands, **attributes).results
            return results[0] if len(results) == 1 else results

        return build

    def region(self, types: Iterable[TensorType], body: Callable[..., Iterable[Value]]) -> Graph:
        """Build a region whose results are `body(builder, *arguments)`."""
        graph = Graph()
        graph.set_results(body(self._inside(graph), *[graph.add_argument(type) for type in types]))
        return graph

    def _inside(self, graph: Graph) -> Self:
        inner = copy.copy(self)
        inner.graph, inner.before = graph, None
        return inner

    def constant(self, value: Constant | torch.Tensor) -> Value:
        return self.build("constant", value=value if isinstance(value, Constant) else Stored(value)).result

    def tensor(self, operand: Operand, dtype: torch.dtype) -> Value:
        """Return a value, a size or a number as a tensor of `dtype`."""
        if isinstance(operand, SymDim):
            operand = self.build("size", value=operand).result
        if isinstance(operand, Value):
            return self.cast(operand, dtype)
        return self.constant(scalar_constant(operand, dtype))

    def full(self, shape: Iterable[Dim], fill: Operand, dtype: torch.dtype) -> Value:
        return self.expand(self.tensor(fill, dtype), shape)

    def iota(self, length: Dim, axis: int = 0, rank: int = 1) -> Value:
        """Return the int64 positions along one axis, with size 1 on the others."""
        positions = self.build("range", start=0, step=1, length=length).result
        return self.reshape(positions, with_axis_replaced((1,) * rank, axis, length))

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.build("cast", x, dtype=dtype).result

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        return x if x.shape == shape else self.build("reshape", x, shape=shape).result

    def unsqueeze(self, x: Value, axis: int) -> Value:
        axis %= x.rank + 1
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def with_rank(self, x: Value, rank: int) -> Value:
        """Add leading axes of size 1, as broadcasting does."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def expand(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        return x if x.shape == shape else self.build("expand", x, shape=shape).result

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        perm = tuple(perm)
        return x if perm == tuple(range(x.rank)) else self.build("transpose", x, perm=perm).result

    def swap_axes(self, x: Value, first: int, second: int) -> Value:
        perm = list(range(x.rank))
        perm[first], perm[second] = perm[second], perm[first]
        return self.transpose(x, perm)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(destination % x.rank, perm.pop(source))
        return self.transpose(x, perm)

    def slice(self, x: Value, axis: int, start: Dim, stop: Dim, step: int = 1) -> Value:
        """Slice one axis. The bounds must satisfy `0 <= start <= stop <= size`."""
        if (start, stop, step) == (0, x.shape[axis], 1):
            return x
        return self.build("slice", x, axis=axis % x.rank, start=start, stop=stop, step=step).result

    def select(self, x: Value, axis: int, index: Dim) -> Value:
        return self.build("gather", x, self.tensor(index, torch.int64), axis=axis % x.rank).result

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.build("concat", *parts, axis=axis % parts[0].rank).result

    def flatten(self, x: Value) -> Value:
        return self.reshape(x, (dims.product(x.shape),))

    def is_all_finite(self, x: Value) -> Value:
        """Return one bool. Numbers so large that their sum overflows may count as infinite."""
        return self.build("equal", self.reshape(self.nan_marks(x, axes=range(x.rank)), ()), 0.0).result

    def greater(self, a: Operand, b: Operand) -> Value:
        return self.build("less", b, a).result
