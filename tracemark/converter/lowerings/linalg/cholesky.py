"""The Cholesky factorisation, and what is solved with it."""

from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.linalg.matrices import (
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
from tracemark.converter.lowerings.linalg.triangular import substitute
from tracemark.ir import Value


@lowers("aten.linalg_cholesky_ex")
def factor(b: LoweringBuilder, a: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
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
def checked_factor(b: LoweringBuilder, a: Value, upper: bool) -> Value:
    return factor(b, a, upper=upper, check_errors=True)[0]


@lowers("aten.cholesky_solve")
def solve(b: LoweringBuilder, rhs: Value, triangle: Value, upper: bool) -> Value:
    halfway = substitute(b, transposed(b, triangle, upper), rhs, upper=False)
    return substitute(b, transposed(b, triangle, not upper), halfway, upper=True)


@lowers("aten.cholesky_inverse")
def inverse(b: LoweringBuilder, triangle: Value, upper: bool) -> Value:
    require_success(b, b.equal(diagonal(b, triangle), 0), "cholesky_inverse")
    return solve(b, identity(b, triangle), triangle, upper)
