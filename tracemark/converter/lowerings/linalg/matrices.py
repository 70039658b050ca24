"""What the factorisations share. A matrix is the last two axes of a tensor, and its rows and columns keep both."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.reductions import any_
from tracemark.ir import Dim, Value
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.types import broadcast

Step = Callable[..., Sequence[Value]]


def repeat(b: LoweringBuilder, times: Dim, step: Step, *carried: Value) -> tuple[Value, ...]:
    """Replace `carried` with `step(builder, position, *carried)` for each position in turn."""
    if times == 0:
        return carried
    region = b.region([INDEX_SCALAR, *(one.type for one in carried)], step)
    return b.build("scan", *carried, regions=[region], length=times, rows=()).results


def repeat_while(b: LoweringBuilder, enter: Value, step: Step, *carried: Value) -> tuple[Value, ...]:
    """Loop if `enter` is true. `step(builder, *carried)` returns whether to go on, and then the next `carried`."""
    return b.build("while_loop", enter, *carried, regions=[b.region([one.type for one in carried], step)]).results


def row_numbers(b: LoweringBuilder, a: Value) -> Value:
    return b.iota(a.shape[-2], 0, 2)


def column_numbers(b: LoweringBuilder, a: Value) -> Value:
    return b.iota(a.shape[-1], 1, 2)


def row(b: LoweringBuilder, a: Value, position: Value) -> Value:
    return b.build("gather", a, b.flatten(position), axis=a.rank - 2).result


def column(b: LoweringBuilder, a: Value, position: Value) -> Value:
    return b.build("gather", a, b.flatten(position), axis=a.rank - 1).result


def take_rows(b: LoweringBuilder, a: Value, order: Value) -> Value:
    """Reorder the rows of each matrix by its own column of row numbers in `order`."""
    positions = b.expand(order, (*a.shape[:-2], order.shape[-2], a.shape[-1]))
    return b.build("gather_elements", a, positions, axis=a.rank - 2).result


def swapped(b: LoweringBuilder, order: Value, first: Value, second: Value) -> Any:
    """Return `order` with the numbers `first` and `second` exchanged."""
    return b.where(b.equal(order, first), second, b.where(b.equal(order, second), first, order))


def transposed(b: LoweringBuilder, a: Value, when: bool = True) -> Value:
    return b.swap_axes(a, -2, -1) if when else a


def diagonal(b: LoweringBuilder, a: Value) -> Any:
    return b.call(aten.diagonal.default, a, 0, -2, -1)


def identity(b: LoweringBuilder, like: Value) -> Value:
    """Return a tensor of the same type as `like`, with ones on the diagonal and zeros elsewhere."""
    return b.expand(b.cast(b.equal(row_numbers(b, like), column_numbers(b, like)), like.dtype), like.shape)


def square_identity(b: LoweringBuilder, a: Value) -> Value:
    """Return the identity that multiplies `a` from the left."""
    rows = row_numbers(b, a)
    return b.expand(b.cast(b.equal(rows, transposed(b, rows)), a.dtype), (*a.shape[:-1], a.shape[-2]))


def symmetric(b: LoweringBuilder, a: Value, upper: bool = False) -> Value:
    """Return the symmetric matrix that one triangle of `a` stands for. The other triangle is not read."""
    a = transposed(b, a, upper)
    return b.build("where", b.less(row_numbers(b, a), column_numbers(b, a)), transposed(b, a), a).result


def batched_with(b: LoweringBuilder, a: Value, *others: Value) -> Value:
    """Broadcast the batch axes against those of other matrices."""
    return b.expand(a, (*broadcast(*(one.shape[:-2] for one in (a, *others))), *a.shape[-2:]))


def largest_magnitude(b: LoweringBuilder, a: Value) -> Value:
    """Return each matrix's largest magnitude, or 1 if that is 0. Dividing by it keeps squares in range."""
    batch = (0,) * (a.rank - 2)
    never_empty = b.pad(b.abs(a), 0, before=(*batch, 0, 0), after=(*batch, 1, 1))
    largest = b.reduce_max(never_empty, axes=(a.rank - 2, a.rank - 1))
    return b.build("where", b.equal(largest, 0), 1, largest).result


def first_failure(b: LoweringBuilder, failed: Value) -> Value:
    """Return LAPACK's `info`: the first true position on the last axis, counted from 1, or 0 if there is none."""
    batch = (0,) * (failed.rank - 1)
    flags = b.pad(b.cast(failed, torch.int32), 0, before=(*batch, 1), after=(*batch, 0))
    return b.cast(b.reshape(b.argmax(flags, axis=failed.rank - 1), failed.shape[:-1]), torch.int32)


@lowers("aten._linalg_check_errors")
def require_success(b: LoweringBuilder, info: Value, operation: str, *, is_matrix: bool = False) -> None:
    fault = "not positive-definite" if "cholesky" in operation else "singular"
    b.require(b.logical_not(any_(b, info)), message=f"{operation}: a matrix is {fault}")
