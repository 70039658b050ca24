"""Applies a graph to every element of a batch at once, as `torch.vmap` does for a function.

A *batched* value has the batch's axes in front of its own. Each of them has size 1 if the value does not vary along it.
"""

from collections.abc import Callable, Sequence

import torch

from tracemark.ir.builder import Builder
from tracemark.ir.graph import Graph, Op, Value
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import Shape, broadcast

_ALONG_AXES = frozenset(
    {"slice", "flip", "cumsum", "softmax", "log_softmax", "argmax", "argmin"}
    | {"reduce_sum", "reduce_mean", "reduce_prod", "reduce_max", "reduce_min"}
)


def inline_batched(b: Builder, graph: Graph, arguments: Sequence[Value], batch_rank: int) -> list[Value]:
    """Move a region's ops to the builder, with batched values for its arguments, and return its results batched."""
    batch = _Batch(batch_rank, dict(zip(graph.arguments, arguments, strict=True)))
    try:
        for op in graph:
            batch.add(Builder(b.graph, op.origins, b.before), op)
        return [batch.batched(b, result) for result in graph.results]
    finally:
        # The values around the region must not go on counting its ops among their users.
        graph.set_results(())
        for op in graph:
            graph.remove(op)


class _Batch:
    def __init__(self, rank: int, arguments: dict[Value, Value]) -> None:
        self._rank = rank
        self._varying = arguments
        self._shared: dict[Value, Value] = {}

    def add(self, b: Builder, op: Op) -> None:
        if not any(value in self._varying for value in op.reads()):
            b.graph.insert(op.clone(self._shared), b.before)
        elif op.kind == "require":
            failed = b.flatten(b.cast(b.logical_not(self.batched(b, op.operands[0])), torch.float32))
            b.require(b.reshape(b.equal(b.reduce_sum(failed, axes=(0,)), 0.0), ()), **op.attributes)
        else:
            self._varying[op.results[0]] = self._rule(op)(b, op, *(self.batched(b, one) for one in op.operands))

    def batched(self, b: Builder, value: Value) -> Value:
        if value in self._varying:
            return self._varying[value]
        return b.with_rank(self._shared.get(value, value), self._rank + value.rank)

    def _rule(self, op: Op) -> Callable[..., Value]:
        if op.definition.elementwise or op.kind == "matmul":
            return self._broadcasting
        if op.kind in _ALONG_AXES:
            return self._along_axes
        rules: dict[str, Callable[..., Value]] = {
            "reshape": lambda b, op, x: b.reshape(x, self._front(x) + op["shape"]),
            "expand": lambda b, op, x: b.expand(self._aligned(b, x, op.result.rank), self._front(x) + op["shape"]),
            "transpose": self._transpose,
            "concat": self._concat,
            "gather": self._gather,
            "gather_nd": lambda b, op, table, tuples: self._look_up(b, table, tuples),
        }
        if op.kind not in rules:
            culprit = op.origins[-1]
            raise Unsupported(
                f"{culprit.torch_op} at {culprit.source_location} cannot be applied to all elements at once; "
                "compute a table outside the function, and index it inside"
            )
        return rules[op.kind]

    def _front(self, x: Value) -> Shape:
        return x.shape[: self._rank]

    def _own(self, x: Value) -> Shape:
        return x.shape[self._rank :]

    def _aligned(self, b: Builder, x: Value, own_rank: int) -> Value:
        """Add axes of size 1 behind the batch's, where broadcasting would have put them."""
        return b.reshape(x, self._front(x) + (1,) * (own_rank - len(self._own(x))) + self._own(x))

    def _broadcasting(self, b: Builder, op: Op, *operands: Value) -> Value:
        return b.build(op.kind, *(self._aligned(b, one, op.result.rank) for one in operands), **op.attributes).result

    def _along_axes(self, b: Builder, op: Op, x: Value) -> Value:
        attributes = dict(op.attributes)
        if "axis" in attributes:
            attributes["axis"] += self._rank
        else:
            attributes["axes"] = [axis + self._rank for axis in op["axes"]]
        return b.build(op.kind, x, **attributes).result

    def _transpose(self, b: Builder, op: Op, x: Value) -> Value:
        return b.transpose(x, [*range(self._rank), *(axis + self._rank for axis in op["perm"])])

    def _concat(self, b: Builder, op: Op, *parts: Value) -> Value:
        front = broadcast(*map(self._front, parts))
        return b.concat([b.expand(part, front + self._own(part)) for part in parts], op["axis"] + self._rank)

    def _gather(self, b: Builder, op: Op, table: Value, indices: Value) -> Value:
        picked = self._look_up(b, b.move_axis(table, self._rank + op["axis"], self._rank), b.unsqueeze(indices, -1))
        # The axes that were in front of the indexed one are now behind those of the indices.
        passed = range(indices.rank, indices.rank + op["axis"])
        order = [*range(self._rank), *passed, *range(self._rank, indices.rank), *range(passed.stop, picked.rank)]
        return b.transpose(picked, order)

    def _look_up(self, b: Builder, table: Value, tuples: Value) -> Value:
        """Do what `gather_nd` does, with each element's tuples in its own table."""
        varying = [axis for axis, size in enumerate(self._front(table)) if size != 1]
        parts = [*(b.iota(table.shape[axis], axis, tuples.rank) for axis in varying), tuples]
        shape = broadcast(*(part.shape[:-1] for part in parts))
        longer = b.concat([b.expand(part, (*shape, part.shape[-1])) for part in parts], -1)
        table = b.reshape(table, (*(table.shape[axis] for axis in varying), *self._own(table)))
        if longer.shape[-1] == 1:
            return b.build("gather", table, b.reshape(longer, shape), axis=0).result
        return b.build("gather_nd", table, longer).result
