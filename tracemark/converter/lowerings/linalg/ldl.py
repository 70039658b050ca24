"""The factorisation of symmetric indefinite matrices, with Bunch and Kaufman's pivoting and LAPACK's packing.

The middle factor has blocks of one or two rows. Each block swaps its last row with row `abs(pivots[k]) - 1` in the
part of the matrix that is still to be factored, and both rows of a block of two have a negative pivot.
"""

import math

import torch

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.linalg.matrices import (
    batched_with,
    column,
    column_numbers,
    diagonal,
    first_failure,
    repeat,
    require_success,
    row,
    row_numbers,
    swapped,
    symmetric,
    take_rows,
    transposed,
)
from tracemark.ir import Value
from tracemark.ir.formulas.terms import Term, where

_PIVOT_RATIO = (1 + math.sqrt(17)) / 8
"""The threshold at which entries grow alike under two blocks of one row and under one block of two."""


def _choose_pivot(b: LoweringBuilder, rest: Value, k: Value) -> tuple[Term, Term]:
    """Return the row to swap in, and whether it makes a block of two with row `k`."""
    rows, sizes, down = Term(b, row_numbers(b, rest)), b.abs(rest), rest.rank - 2
    step, entries = Term(b, k), column(b, sizes, k)
    head, below = Term(b, row(b, entries, k)), where(rows > step, Term(b, entries), 0)
    rival, rival_row = below.reduce_max(axes=(down,)), below.argmax(axis=down)
    rival_entries = Term(b, transposed(b, take_rows(b, sizes, rival_row.value)))
    rival_head = rival_entries.gather_elements(rival_row, axis=down)
    rival_rest = where((rows < step) | rows.equal(rival_row), 0, rival_entries).reduce_max(axes=(down,))
    is_weak = (head < rival * _PIVOT_RATIO) & (head < rival * _PIVOT_RATIO * (rival / rival_rest))
    return where(is_weak, rival_row, step), is_weak & (rival_head < rival_rest * _PIVOT_RATIO)


def _solve_block(own: Term, other: Term, other_diagonal: Term, own_diagonal: Term, coupling: Term) -> Term:
    """Solve for one unknown of a block of two. Everything is divided by the coupling, the block's largest entry."""
    other_ratio = other_diagonal / coupling
    return (other_ratio * own - other) / coupling / (other_ratio * (own_diagonal / coupling) - 1)


@lowers("aten.linalg_ldl_factor_ex")
def factor(b: LoweringBuilder, a: Value, *, hermitian: bool, check_errors: bool) -> tuple[Value, Value, Value]:
    size, batch = a.shape[-1], a.shape[:-2]

    def eliminate(b: LoweringBuilder, k: Value, rest: Value, packed: Value, pivots: Value) -> list[Value]:
        rows, columns, step = Term(b, row_numbers(b, a)), Term(b, column_numbers(b, a)), Term(b, k)
        is_pending = Term(b, row(b, pivots, k)).equal(0)
        chosen, is_pair = _choose_pivot(b, rest, k)
        last = step + (is_pair & is_pending).to(torch.int64)
        order = swapped(b, rows.value, last.value, where(is_pending, chosen, last).value)
        rest = take_rows(b, transposed(b, take_rows(b, rest, order)), order)

        following = (step + 1).minimum(Term(b, b.tensor(size - 1, torch.int64))).value
        u, v = Term(b, column(b, rest, k)), Term(b, column(b, rest, following))
        p, q, r = (Term(b, row(b, one.value, at)) for one, at in ((u, k), (u, following), (v, following)))
        first = where(is_pair, _solve_block(u, v, r, p, q), u / where(p.equal(0), 1, p))
        second = where(is_pair, _solve_block(v, u, p, r, q), 0)
        update = first * Term(b, transposed(b, u.value)) + second * Term(b, transposed(b, v.value))

        is_below = rows > last
        entries = where(columns.equal(step), where(is_below, first, u), where(is_below, second, v))
        is_written = is_pending & (columns >= step) & (columns <= last) & (columns <= rows)
        code = where(is_pair, -1 - chosen, chosen + 1)
        return [
            (Term(b, rest) - where(is_pending & is_below & (columns > last), update, 0)).value,
            where(is_written, entries, Term(b, packed)).value,
            where(is_pending & (rows >= step) & (rows <= last), code, Term(b, pivots)).value,
        ]

    unwritten = b.full(a.shape, 0, a.dtype), b.full((*batch, size, 1), 0, torch.int64)
    _, packed, pivots = repeat(b, size, eliminate, symmetric(b, a), *unwritten)
    pivots = b.cast(b.reshape(pivots, (*batch, size)), torch.int32)
    has_no_size = b.logical_not(b.greater(b.abs(diagonal(b, packed)), 0))
    info = first_failure(b, b.logical_and(b.greater(pivots, 0), has_no_size))
    if check_errors:
        require_success(b, info, "ldl_factor")
    return packed, pivots, info


@lowers("aten.linalg_ldl_solve")
def solve(b: LoweringBuilder, packed: Value, pivots: Value, rhs: Value, *, hermitian: bool) -> Value:
    size, down = packed.shape[-1], packed.rank - 2
    rows, codes = Term(b, row_numbers(b, packed)), Term(b, b.unsqueeze(pivots, -1)).to(torch.int64)
    is_paired = codes < 0
    opens_pair = is_paired & is_paired.to(torch.int64).cumsum(axis=down).remainder(2).equal(1)
    mates = where(opens_pair, rows + 1, where(is_paired, rows - 1, rows))
    lasts = rows.maximum(mates)
    partners = where(mates < rows, rows, abs(codes) - 1)
    heads = b.unsqueeze(diagonal(b, packed), -1)
    couplings = Term(b, symmetric(b, packed)).gather_elements(mates, axis=down + 1)

    def swap(b: LoweringBuilder, k: Value, x: Value) -> Value:
        return take_rows(b, x, swapped(b, rows.value, row(b, lasts.value, k), row(b, partners.value, k)))

    def multipliers(b: LoweringBuilder, k: Value) -> Value:
        return b.build("where", b.greater(rows.value, row(b, lasts.value, k)), column(b, packed, k), 0).result

    def solve_blocks(b: LoweringBuilder, x: Value) -> Term:
        other, other_head = (Term(b, take_rows(b, one, mates.value)) for one in (x, heads))
        own, head = Term(b, x), Term(b, heads)
        paired = _solve_block(own, other, other_head, head, Term(b, couplings.value))
        return where(Term(b, is_paired.value), paired, own / head)

    def go_down(b: LoweringBuilder, k: Value, x: Value) -> list[Value]:
        x = swap(b, k, x)
        x = b.sub(x, b.mul(multipliers(b, k), row(b, x, k)))
        return [b.where(b.equal(lasts.value, k), solve_blocks(b, x).value, x)]

    def go_up(b: LoweringBuilder, step: Value, x: Value) -> list[Value]:
        k = b.sub(size - 1, step)
        known = b.matmul(transposed(b, multipliers(b, k)), x)
        return [swap(b, k, b.where(b.equal(rows.value, k), b.sub(x, known), x))]

    return repeat(b, size, go_up, *repeat(b, size, go_down, batched_with(b, rhs, packed)))[0]
