"""Branches, loops and run-time checks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tracemark.ir.builder import Builder
from tracemark.ir.definition import define
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Graph, Value
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import TensorType, check

BOOL_SCALAR = TensorType(torch.bool, ())

_Body = Callable[..., tuple[Tensor, ...]]
_Branch = Callable[[Builder], Value]


def _check_fit(values: Sequence[Value], types: Sequence[TensorType], problem: str) -> None:
    fits = len(values) == len(types) and not any(map(TensorType.conflicts_with, types, [one.type for one in values]))
    check(fits, problem)


@define("cond")
class Cond:
    """Runs the first region if the operand is true, else the second. `binds` has the sizes on which they differ."""

    @staticmethod
    def infer(
        predicate: TensorType, *, regions: tuple[Graph, ...], types: tuple[TensorType, ...], binds: tuple[Dim, ...]
    ) -> tuple[TensorType, ...]:
        check(predicate == BOOL_SCALAR and len(regions) == 2, "it takes a 0-d bool and two regions")
        for region in regions:
            _check_fit(region.results, types, "a branch does not give the declared types")
        return types

    @staticmethod
    def evaluate(predicate: Tensor, *, regions: tuple[_Body, ...], types: tuple[TensorType, ...]) -> tuple[Tensor, ...]:
        return regions[0 if predicate else 1]()


def choose(b: Builder, condition: Value, taken: _Branch, otherwise: _Branch) -> Value:
    """Build a `cond` that gives one tensor. Each function builds its branch with the builder that it is given."""
    first, second = b.region([], lambda inner: [taken(inner)]), b.region([], lambda inner: [otherwise(inner)])
    return b.build("cond", condition, regions=[first, second], types=(first.results[0].type,), binds=()).result


@define("while_loop")
class WhileLoop:
    """Repeats the region while its first result is true. The region maps `carried` to `(again, *carried)`.

    If a carried value changes its shape, `types` has the types at the end, and `binds` the new sizes in them.
    """

    @staticmethod
    def infer(
        enter: TensorType,
        *carried: TensorType,
        regions: tuple[Graph],
        types: tuple[TensorType, ...] | None = None,
        binds: tuple[Dim, ...] = (),
    ) -> tuple[TensorType, ...]:
        check(enter == BOOL_SCALAR, "the condition is not a 0-d bool")
        _check_fit(regions[0].arguments, carried, "the body does not take the carried values")
        _check_fit(regions[0].results, (enter, *(types or carried)), "the body does not give back the carried values")
        return types or carried

    @staticmethod
    def evaluate(again: Tensor, *carried: Tensor, regions: tuple[_Body], types: object = None) -> tuple[Tensor, ...]:
        while again:
            results = regions[0](*carried)
            again, carried = results[0], results[1:]
        return carried


@define("scan")
class Scan:
    """Runs the region `length` times. It maps `(step, *carried)` to `(*carried, *rows)`, and the rows are stacked."""

    @staticmethod
    def infer(
        *carried: TensorType, regions: tuple[Graph], length: Dim, rows: tuple[TensorType, ...]
    ) -> tuple[TensorType, ...]:
        _check_fit(regions[0].arguments, (INDEX_SCALAR, *carried), "the body does not take the carried values")
        _check_fit(regions[0].results, (*carried, *rows), "the body does not give the declared types")
        return (*carried, *(row.with_shape((length, *row.shape)) for row in rows))

    @staticmethod
    def evaluate(
        *carried: Tensor, regions: tuple[_Body], length: int, rows: tuple[TensorType, ...]
    ) -> tuple[Tensor, ...]:
        stacks = [torch.empty((length, *row.shape), dtype=row.dtype) for row in rows]  # type: ignore[arg-type]
        for step in range(length):
            results = regions[0](torch.tensor(step), *carried)
            carried = results[: len(carried)]
            for stack, row in zip(stacks, results[len(carried) :], strict=True):
                stack[step] = row
        return (*carried, *stacks)


@define("require", has_effect=True)
class Require:
    """Fails the run unless the operand is true."""

    @staticmethod
    def infer(condition: TensorType, *, message: str) -> tuple[()]:
        check(condition == BOOL_SCALAR, "the condition is not a 0-d bool")
        return ()

    @staticmethod
    def evaluate(condition: Tensor, *, message: str) -> tuple[()]:
        if not condition:
            raise RuntimeError(message)
        return ()
