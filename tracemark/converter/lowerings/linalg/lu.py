"""The LU factorisation with partial pivoting, and the solutions, inverses and determinants that come from it.

As in LAPACK, both triangles are packed into one matrix, and step `k` swaps row `k` with row `pivots[k] - 1`.
"""

from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.checks import require_between
from tracemark.converter.lowerings.linalg.matrices import (
    batched_with,
    column,
    column_numbers,
    diagonal,
    first_failure,
    identity,
    repeat,
    require_success,
    row,
    row_numbers,
    swapped,
    take_rows,
    transposed,
)
from tracemark.converter.lowerings.linalg.triangular import substitute
from tracemark.converter.lowerings.reductions import prod, sum_
from tracemark.ir import Value, dims
from tracemark.ir.refusals import Unsupported


@lowers("aten.linalg_lu_factor_ex")
def factor(
    b: LoweringBuilder, a: Value, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Value, Value, Value]:
    if not pivot:
        raise Unsupported("it is asked not to pivot, which eager cannot do on a CPU either")
    steps = dims.minimum(*a.shape[-2:])
    rows, columns, positions = row_numbers(b, a), column_numbers(b, a), b.iota(steps)

    def eliminate(b: LoweringBuilder, k: Value, packed: Value, pivots: Value) -> list[Value]:
        best = b.argmax(b.where(b.less(rows, k), -1, b.abs(column(b, packed, k))), axis=a.rank - 2)
        packed = take_rows(b, packed, swapped(b, rows, k, best))
        entries = column(b, packed, k)
        head = row(b, entries, k)
        # A zero pivot has only zeros below it, so there is nothing to eliminate.
        multipliers = b.div(entries, b.where(b.equal(head, 0), 1, head))
        reduced = b.where(b.equal(columns, k), multipliers, b.sub(packed, b.mul(multipliers, row(b, packed, k))))
        is_changed = b.logical_and(b.less(k, rows), b.less_equal(k, columns))
        chosen = b.cast(b.add(b.reshape(best, best.shape[:-1]), 1), torch.int32)
        return [b.where(is_changed, reduced, packed), b.where(b.equal(positions, k), chosen, pivots)]

    packed, pivots = repeat(b, steps, eliminate, a, b.full((*a.shape[:-2], steps), 0, torch.int32))
    info = first_failure(b, b.equal(diagonal(b, packed), 0))
    if check_errors:
        require_success(b, info, "lu_factor")
    return packed, pivots, info


def _row_order(b: LoweringBuilder, packed: Value, pivots: Value) -> Value:
    """Return a column that says which row of the original matrix each row of the factors' product is."""
    rows = row_numbers(b, packed)
    partners = b.unsqueeze(b.sub(b.cast(pivots, torch.int64), 1), -1)

    def swap(b: LoweringBuilder, k: Value, order: Value) -> list[Value]:
        return [take_rows(b, order, swapped(b, rows, k, row(b, partners, k)))]

    return repeat(b, pivots.shape[-1], swap, batched_with(b, rows, partners))[0]


def _require_pivots(b: LoweringBuilder, packed: Value, pivots: Value) -> None:
    require_between(b, pivots, 1, packed.shape[-2], f"expected pivots from 1 to {packed.shape[-2]}")


@lowers("aten.lu_unpack")
def unpack_given(b: LoweringBuilder, packed: Value, pivots: Value, unpack_data: bool, unpack_pivots: bool) -> Any:
    if unpack_pivots:
        _require_pivots(b, packed, pivots)
    return unpack(b, packed, pivots, unpack_data, unpack_pivots)


def unpack(
    b: LoweringBuilder, packed: Value, pivots: Value, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Value, Value, Value]:
    permutation = lower = upper = b.full((0,), 0, packed.dtype)
    if unpack_pivots:
        order = transposed(b, _row_order(b, packed, pivots))
        permutation = b.cast(b.equal(row_numbers(b, packed), order), packed.dtype)
    if unpack_data:
        steps = dims.minimum(*packed.shape[-2:])
        is_below = b.less(column_numbers(b, packed), row_numbers(b, packed))
        lower = b.slice(b.where(is_below, packed, identity(b, packed)), -1, 0, steps)
        upper = b.slice(b.where(is_below, 0, packed), -2, 0, steps)
    return permutation, lower, upper


@lowers("aten.linalg_lu")
def unpacked_factor(b: LoweringBuilder, a: Value, *, pivot: bool) -> tuple[Value, Value, Value]:
    return unpack(b, *factor(b, a, pivot=pivot)[:2])


@lowers("aten.linalg_lu_solve")
def solve_given(b: LoweringBuilder, packed: Value, pivots: Value, rhs: Value, *, left: bool, adjoint: bool) -> Value:
    _require_pivots(b, packed, pivots)
    return solve_factored(b, packed, pivots, rhs, left=left, adjoint=adjoint)


def solve_factored(
    b: LoweringBuilder, packed: Value, pivots: Value, rhs: Value, *, left: bool = True, adjoint: bool = False
) -> Value:
    order = _row_order(b, packed, pivots)
    x = batched_with(b, transposed(b, rhs, not left), packed)
    if adjoint == left:
        packed = transposed(b, packed)
        x = substitute(b, packed, substitute(b, packed, x, upper=False), upper=True, unit=True)
        x = b.scatter_elements(x, b.expand(order, x.shape), x, axis=x.rank - 2, reduction="none")
    else:
        x = substitute(b, packed, substitute(b, packed, take_rows(b, x, order), upper=False, unit=True), upper=True)
    return transposed(b, x, not left)


@lowers("aten._linalg_solve_ex")
def solve(b: LoweringBuilder, a: Value, rhs: Value, *, left: bool, check_errors: bool) -> tuple[Value, ...]:
    packed, pivots, info = factor(b, a)
    if check_errors:
        require_success(b, info, "solve")
    is_vector = rhs.rank == 1 or rhs.shape == a.shape[:-1]
    x = solve_factored(b, packed, pivots, b.unsqueeze(rhs, -1) if is_vector else rhs, left=left)
    return b.reshape(x, x.shape[:-1]) if is_vector else x, packed, pivots, info


@lowers("aten.linalg_inv_ex")
def inverse(b: LoweringBuilder, a: Value, *, check_errors: bool) -> tuple[Value, Value]:
    packed, pivots, info = factor(b, a)
    if check_errors:
        require_success(b, info, "inv")
    return solve_factored(b, packed, pivots, identity(b, a)), info


def _determinant_factors(b: LoweringBuilder, packed: Value, pivots: Value) -> Any:
    """Return the diagonal, negated wherever rows were swapped."""
    entries = diagonal(b, packed)
    stayed = b.equal(b.cast(pivots, torch.int64), b.add(b.iota(pivots.shape[-1]), 1))
    return b.where(stayed, entries, b.neg(entries))


@lowers("aten._linalg_det")
def determinant(b: LoweringBuilder, a: Value) -> tuple[Value, ...]:
    packed, pivots, _ = factor(b, a)
    product = prod(b, _determinant_factors(b, packed, pivots), -1)
    b.context.signs.determinants[product] = a
    return product, packed, pivots


@lowers("aten._linalg_slogdet")
def sign_and_log_determinant(b: LoweringBuilder, a: Value) -> tuple[Value, ...]:
    packed, pivots, _ = factor(b, a)
    factors = _determinant_factors(b, packed, pivots)
    sign = prod(b, b.call(aten.sign.default, factors), -1)
    return sign, sum_(b, b.log(b.abs(factors)), -1), packed, pivots
