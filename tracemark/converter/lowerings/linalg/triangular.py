"""Triangular systems."""

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.linalg.matrices import (
    batched_with,
    column,
    column_numbers,
    repeat,
    row,
    row_numbers,
    transposed,
)
from tracemark.ir import Value


def substitute(b: LoweringBuilder, a: Value, rhs: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solve `a @ x = rhs`. The other triangle is not read, and with `unit` neither is the diagonal."""
    rows, columns = row_numbers(b, a), column_numbers(b, a)
    rhs = batched_with(b, rhs, a)

    def solve_row(b: LoweringBuilder, step: Value, x: Value) -> list[Value]:
        k = b.sub(a.shape[-1] - 1, step) if upper else step
        equation = row(b, a, k)
        known = b.where(b.less(k, columns) if upper else b.less(columns, k), equation, 0)
        rest = b.sub(row(b, rhs, k), b.matmul(known, x))
        return [b.where(b.equal(rows, k), rest if unit else b.div(rest, column(b, equation, k)), x)]

    return repeat(b, a.shape[-1], solve_row, b.full(rhs.shape, 0, rhs.dtype))[0]


@lowers("aten.linalg_solve_triangular")
def solve_triangular(
    b: LoweringBuilder, a: Value, rhs: Value, *, upper: bool, left: bool, unitriangular: bool
) -> Value:
    a, rhs = transposed(b, a, not left), transposed(b, rhs, not left)
    return transposed(b, substitute(b, a, rhs, upper=upper == left, unit=unitriangular), not left)


@lowers("aten.triangular_solve")
def triangular_solve(
    b: LoweringBuilder, rhs: Value, a: Value, upper: bool, transpose: bool, unit: bool
) -> tuple[Value, Value]:
    solution = substitute(b, transposed(b, a, transpose), rhs, upper=upper != transpose, unit=unit)
    return solution, batched_with(b, a, rhs)
