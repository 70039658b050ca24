"""Triangular systems, and the Cholesky factorisation, which turns a positive-definite system into two of them."""

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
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


@lowers("aten.linalg_cholesky_ex")
def cholesky(b: LoweringBuilder, a: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    a = transposed(b, a, upper)
    rows, columns = row_numbers(b, a), column_numbers(b, a)

    def fill_column(b: LoweringBuilder, k: Value, lower: Value) -> list[Value]:
        rest = b.sub(column(b, a, k), b.matmul(lower, transposed(b, row(b, lower, k))))
        entries = b.where(b.less(rows, k), 0, b.div(rest, b.sqrt(row(b, rest, k))))
        return [b.where(b.equal(columns, k), entries, lower)]

    (lower,) = repeat(b, a.shape[-1], fill_column, b.full(a.shape, 0, a.dtype))
    info = first_failure(b, b.logical_not(b.greater(diagonal(b, lower), 0)))
    if check_errors:
        require_success(b, info, "cholesky")
    return transposed(b, lower, upper), info


@lowers("aten.cholesky")
def checked_cholesky(b: LoweringBuilder, a: Value, upper: bool) -> Value:
    return cholesky(b, a, upper=upper, check_errors=True)[0]


@lowers("aten.cholesky_solve")
def cholesky_solve(b: LoweringBuilder, rhs: Value, triangle: Value, upper: bool) -> Value:
    halfway = substitute(b, transposed(b, triangle, upper), rhs, upper=False)
    return substitute(b, transposed(b, triangle, not upper), halfway, upper=True)


@lowers("aten.cholesky_inverse")
def cholesky_inverse(b: LoweringBuilder, triangle: Value, upper: bool) -> Value:
    require_success(b, b.equal(diagonal(b, triangle), 0), "cholesky_inverse")
    return cholesky_solve(b, identity(b, triangle), triangle, upper)
