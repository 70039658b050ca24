"""`cond`, `while_loop`, `scan` and `map`."""

from collections.abc import Sequence
from typing import Any

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, as_tensor, scalar_dtype
from tracemark.converter.importer.walker import Subgraph
from tracemark.ir import Dim, SymDim, TensorType, Value, dims
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.refusals import Unsupported


def _truth(b: LoweringBuilder, condition: Argument) -> Value:
    return b.reshape(as_tensor(b, condition, torch.bool), ())


def _tensors(b: LoweringBuilder, results: Sequence[Argument]) -> list[Value]:
    """Turn numbers into 0-d tensors, since only tensors can enter or leave a region."""
    return [one if isinstance(one, Value) else as_tensor(b, one, scalar_dtype(one)) for one in results]


def _like(b: LoweringBuilder, values: Sequence[Value], originals: Sequence[Any]) -> list[Any]:
    """Undo `_tensors`, by making a size of each value whose original was an int."""
    pairs = zip(values, originals, strict=True)
    return [b.as_size(value) if isinstance(original, int | SymDim) else value for value, original in pairs]


@lowers("higher_order.cond")
def cond(
    b: LoweringBuilder, predicate: Argument, taken: Subgraph, otherwise: Subgraph, operands: Sequence[Any]
) -> list[Any]:
    returned: list[Any] = []

    def branch(inner: LoweringBuilder, body: Subgraph) -> list[Value]:
        returned[:] = body(inner, *operands)
        return _tensors(inner, [one for one in returned if one is not None])

    regions = [b.region((), lambda inner, body=body: branch(inner, body)) for body in (taken, otherwise)]
    binds: list[Dim] = []

    def merged(size: Dim, other: Dim) -> Dim:
        if size != other:
            binds.append(b.new_size())
        return size if size == other else binds[-1]

    pairs = zip(regions[0].results, regions[1].results, strict=True)
    types = [one.type.with_shape(map(merged, one.shape, other.shape)) for one, other in pairs]
    results = b.build("cond", _truth(b, predicate), regions=regions, types=types, binds=binds).results
    restored = iter(_like(b, results, [one for one in returned if one is not None]))
    return [None if one is None else next(restored) for one in returned]


@lowers("higher_order.while_loop")
def while_loop(
    b: LoweringBuilder, test: Subgraph, step: Subgraph, carried: Sequence[Any], extra: Sequence[Any]
) -> list[Any]:
    def body(inner: LoweringBuilder, *arguments: Value) -> list[Value]:
        following = step(inner, *_like(inner, arguments, carried), *extra)
        return [_truth(inner, test(inner, *following, *extra)[0]), *_tensors(inner, following)]

    initial = _tensors(b, carried)
    enter = _truth(b, test(b, *carried, *extra)[0])
    inside, after = (_carried_types(b, initial, step.varying_axes(len(initial))) for _ in range(2))
    pairs = zip(after, initial, strict=True)
    binds = [size for type, one in pairs for size, old in zip(type.shape, one.shape, strict=True) if size != old]
    changes = {"types": after, "binds": binds} if binds else {}
    return _like(
        b, b.build("while_loop", enter, *initial, regions=[b.region(inside, body)], **changes).results, carried
    )


def _carried_types(b: LoweringBuilder, initial: Sequence[Value], varying: Sequence[set[int]]) -> list[TensorType]:
    """Return the types of carried values, with a new size for each axis that varies from step to step."""
    return [
        one.type.with_shape(b.new_size() if axis in axes else size for axis, size in enumerate(one.shape))
        for one, axes in zip(initial, varying, strict=True)
    ]


@lowers("higher_order.scan")
def scan(
    b: LoweringBuilder, step: Subgraph, initial: Sequence[Value], xs: Sequence[Value], extra: Sequence[Any]
) -> list[Any]:
    returned: list[Any] = []

    def body(inner: LoweringBuilder, position: Value, *carried: Value) -> list[Value]:
        returned[:] = step(inner, *carried, *(inner.gather(x, position, axis=0) for x in xs), *extra)
        return [one for one in returned if one is not None]

    region = b.region([INDEX_SCALAR, *(one.type for one in initial)], body)
    rows: list[TensorType] = [result.type for result in region.results[len(initial) :]]
    inner_sizes = {size for op in region.walk() for size in op.binds}
    if any(dims.symbols(size) & inner_sizes for row in rows for size in row.shape):
        raise Unsupported("the shape of what it stacks depends on the data")
    results = iter(b.build("scan", *initial, regions=[region], length=xs[0].shape[0], rows=rows).results)
    return [None if one is None else next(results) for one in returned]


@lowers("higher_order.with_effects")
def with_effects(b: LoweringBuilder, token: Value, op: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    # The token only keeps effects in order, which the IR does by itself.
    results = b.call(op, *args, **kwargs)
    return (token, *results) if isinstance(results, tuple) else (token, results)


@lowers("higher_order.map_impl")
def map_(b: LoweringBuilder, step: Subgraph, xs: Sequence[Value], extra: Sequence[Any]) -> list[Any]:
    return scan(b, step, (), xs, extra)
