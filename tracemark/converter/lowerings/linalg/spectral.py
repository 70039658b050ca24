"""`svd`, `eigh` and the pseudo-inverse, by one-sided Jacobi rotations in float64.

The vectors may have other signs than eager's. So each is noted for the importer, which proves that the signs cancel.
"""

import math
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.signs.patterns import Decomposition
from tracemark.converter.lowerings.checks import require_all
from tracemark.converter.lowerings.linalg.matrices import (
    diagonal,
    identity,
    largest_magnitude,
    repeat,
    repeat_while,
    row,
    row_numbers,
    square_identity,
    symmetric,
    take_rows,
    transposed,
)
from tracemark.converter.lowerings.linalg.qr import qr
from tracemark.converter.lowerings.reductions import any_
from tracemark.ir import Dim, Value, dims
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.refusals import Unsupported

_ORTHOGONAL_COSINE = 2e-15
_NEGLIGIBLE_SQUARE = 1e-40
"""The squared length at which a row is rounding noise beside entries of size 1, with no direction worth correcting."""
_MOST_SWEEPS = 60
"""A limit that only ends a chase after rounding noise. Convergence is quadratic, and takes about ten sweeps."""


def _row_products(b: LoweringBuilder, x: Value, y: Value) -> Any:
    return b.reduce_sum(b.mul(x, y), axes=(x.rank - 1,))


def _tangent(square: Term, other_square: Term, twice_overlap: Term, comes_first: Term) -> Term:
    """Return the tangent of the smaller angle that makes two rows orthogonal. The other row's has the opposite sign."""
    is_skew = abs(twice_overlap) > (square * other_square).sqrt() * (2 * _ORTHOGONAL_COSINE)
    excess = other_square - square
    radius = (excess * excess + twice_overlap * twice_overlap).sqrt()
    is_longer = (excess < 0) | (excess.equal(0) & comes_first)
    tangent = twice_overlap / (excess + where(is_longer, -radius, radius))
    return where(is_skew & (square.minimum(other_square) > _NEGLIGIBLE_SQUARE), tangent, 0)


def _rotate_pairs(b: LoweringBuilder, step: Value, x: Value, width: Dim) -> tuple[Value, Value]:
    """Make the first `width` entries of each row `i` orthogonal to those of row `step - i`, and say if any moved."""
    rows = row_numbers(b, x)
    partners = b.remainder(b.sub(step, rows), x.shape[-2])
    others = row(b, x, partners)
    own, theirs = b.slice(x, -1, 0, width), b.slice(others, -1, 0, width)
    square, overlap = _row_products(b, own, own), b.where(b.equal(rows, partners), 0, _row_products(b, own, theirs))
    # Both rows of a pair must turn by the very same angle, whatever order their sums were taken in.
    measures = square, row(b, square, partners), b.add(overlap, row(b, overlap, partners)), b.less(rows, partners)
    tangent = _tangent(*(Term(b, one) for one in measures))
    turned = (Term(b, x) - tangent * Term(b, others)) / (tangent * tangent + 1).sqrt()
    return turned.value, any_(b, tangent.value)


def _orthogonalized(b: LoweringBuilder, x: Value, width: Dim) -> Value:
    """Rotate rows until their first `width` entries, which are of size about 1, are orthogonal."""

    def rotate(b: LoweringBuilder, step: Value, x: Value, moved: Value) -> list[Value]:
        x, turned = _rotate_pairs(b, step, x, width)
        return [x, b.logical_or(moved, turned)]

    def sweep(b: LoweringBuilder, x: Value, sweeps: Value) -> list[Value]:
        x, moved = repeat(b, x.shape[-2], rotate, x, b.tensor(False, torch.bool))
        return [b.logical_and(moved, b.less(sweeps, _MOST_SWEEPS)), x, b.add(sweeps, 1)]

    return repeat_while(b, b.tensor(True, torch.bool), sweep, x, b.tensor(1, torch.int64))[0]


def _with_rotation(b: LoweringBuilder, a: Value) -> tuple[Value, Value]:
    """Return `(rotation @ a, rotation)`, for a rotation that makes the rows of `a` orthogonal."""
    width = a.shape[-1]
    both = _orthogonalized(b, b.concat([a, square_identity(b, a)], -1), width)
    return b.slice(both, -1, 0, width), b.slice(both, -1, width, both.shape[-1])


def _normalized(b: LoweringBuilder, a: Value) -> tuple[Value, Value]:
    """Return each matrix in float64, scaled to entries of at most 1, and the number that it was divided by."""
    wide = b.cast(a, torch.float64)
    unit = largest_magnitude(b, wide)
    return b.div(wide, unit), unit


def _is_tall(a: Value) -> bool:
    """Return whether the example has more rows than columns. Transposing it then saves work, with the same result."""
    return (dims.example(a.shape[-2] - a.shape[-1]) or 0) > 0


def _require_numbers(b: LoweringBuilder, a: Value) -> None:
    b.require(b.logical_not(any_(b, b.is_nan(a))), message="a matrix that holds NaN has no singular values")


def _require_finite(b: LoweringBuilder, a: Value) -> None:
    require_all(b, b.less(b.abs(a), math.inf), "expected a matrix that holds no NaN or infinity")


def _sorted(b: LoweringBuilder, values: Value, dtype: torch.dtype, descending: bool) -> Any:
    return b.call(aten.sort.default, _as_vector(b, values, dtype), -1, descending)[0]


@lowers("aten.linalg_svdvals")
def singular_values(b: LoweringBuilder, a: Value, *, driver: str | None = None) -> Value:
    _require_numbers(b, a)
    x, unit = _normalized(b, transposed(b, a, _is_tall(a)))
    x = _orthogonalized(b, x, x.shape[-1])
    lengths = b.mul(b.sqrt(_row_products(b, x, x)), unit)
    return b.slice(_sorted(b, lengths, a.dtype, descending=True), -1, 0, dims.minimum(*a.shape[-2:]))


def _eigenpairs(b: LoweringBuilder, a: Value) -> tuple[Value, Value]:
    """Return a symmetric matrix's eigenvalues as a column and its eigenvectors as rows, in float64 and in no order."""
    _require_finite(b, a)
    x, unit = _normalized(b, a)
    # Adding the norm leaves no eigenvalue negative, and then the singular vectors are eigenvectors.
    norm = b.sqrt(b.reduce_sum(b.mul(x, x), axes=(x.rank - 2, x.rank - 1)))
    _, vectors = _with_rotation(b, b.add(x, b.mul(identity(b, x), norm)))
    return b.mul(_row_products(b, b.matmul(vectors, x), vectors), unit), vectors


@lowers("aten.linalg_eigvalsh")
def symmetric_eigenvalues(b: LoweringBuilder, a: Value, triangle: str) -> Any:
    values, _ = _eigenpairs(b, symmetric(b, a, upper=triangle.upper() == "U"))
    return _sorted(b, values, a.dtype, descending=False)


@lowers("aten.linalg_pinv.atol_rtol_tensor")
def pseudo_inverse(b: LoweringBuilder, a: Value, *, atol: Value | None, rtol: Value | None, hermitian: bool) -> Value:
    a = symmetric(b, a) if hermitian else a
    _require_finite(b, a)
    x, unit = _normalized(b, transposed(b, a, _is_tall(a)))
    x, rotation = _with_rotation(b, x)
    squares = _row_products(b, x, x)
    lengths = b.mul(b.sqrt(squares), unit)
    is_kept = b.greater(lengths, _cutoff(b, a, largest_magnitude(b, lengths), atol, rtol))
    inverse = b.matmul(transposed(b, b.mul(x, b.where(is_kept, b.reciprocal(squares), 0))), rotation)
    return transposed(b, b.cast(b.div(inverse, unit), a.dtype), _is_tall(a))


def _cutoff(b: LoweringBuilder, a: Value, largest: Value, atol: Value | None, rtol: Value | None) -> Any:
    """Return the singular value up to which a direction counts as null."""

    def for_each_matrix(tolerance: Value) -> Value:
        return b.reshape(b.cast(tolerance, torch.float64), (*tolerance.shape, 1, 1))

    absolute = for_each_matrix(atol) if atol else b.tensor(0, torch.float64)
    rounding = b.mul(b.tensor(dims.maximum(*a.shape[-2:]), torch.float64), torch.finfo(a.dtype).eps)
    relative = for_each_matrix(rtol) if rtol else b.where(b.greater(absolute, 0), 0, rounding)
    return b.maximum(absolute, b.mul(relative, largest))


def _recomposed(b: LoweringBuilder, values: Value, vectors: Value, dtype: torch.dtype) -> Value:
    return symmetric(b, b.cast(b.matmul(transposed(b, vectors), b.mul(values, vectors)), dtype))


@lowers("aten.linalg_matrix_sqrth")
def square_root(b: LoweringBuilder, a: Value) -> Value:
    values, vectors = _eigenpairs(b, symmetric(b, a))
    return _recomposed(b, b.sqrt(b.maximum(values, 0)), vectors, a.dtype)


@lowers("aten.linalg_polar")
def polar(b: LoweringBuilder, a: Value) -> tuple[Value, Value]:
    _require_numbers(b, a)
    x, unit = _normalized(b, transposed(b, a))
    x, rotation = _with_rotation(b, x)
    relative = b.sqrt(_row_products(b, x, x))
    if b.is_read(0):
        is_null = b.less_equal(relative, b.mul(largest_magnitude(b, relative), torch.finfo(a.dtype).eps))
        b.require(b.logical_not(any_(b, is_null)), message="a singular matrix has no unique orthogonal polar factor")
    orthogonal = b.matmul(transposed(b, b.div(x, relative)), rotation)
    return b.cast(orthogonal, a.dtype), _recomposed(b, b.mul(relative, unit), rotation, a.dtype)


def _sorting_order(b: LoweringBuilder, values: Value, descending: bool) -> Value:
    """Return the row numbers that sort a column."""
    return b.unsqueeze(b.call(aten.sort.default, b.reshape(values, values.shape[:-1]), -1, descending)[1], -1)


def _as_vector(b: LoweringBuilder, values: Value, dtype: torch.dtype) -> Value:
    return b.cast(b.reshape(values, values.shape[:-1]), dtype)


def _orthonormal_columns(b: LoweringBuilder, x: Value, full: bool) -> Value:
    """Normalise orthogonal columns, and complete the basis where they are null or, with `full`, too few."""
    basis, triangle = qr(b, x, "complete" if full else "reduced")
    lengths = diagonal(b, triangle)
    batch = (0,) * (x.rank - 2)
    lengths = b.pad(lengths, 1, before=(*batch, 0), after=(*batch, basis.shape[-1] - lengths.shape[-1]))
    return b.build("where", b.less(b.unsqueeze(lengths, -2), 0), b.neg(basis), basis).result


def _singular_triples(b: LoweringBuilder, a: Value, full: bool) -> tuple[Value, Value, Value]:
    """Return `(U, S, V)`, where both matrices have the vectors as columns."""
    _require_numbers(b, a)
    count = dims.minimum(*a.shape[-2:])
    x, unit = _normalized(b, transposed(b, a, _is_tall(a)))
    x, rotation = _with_rotation(b, x)
    lengths = b.mul(b.sqrt(_row_products(b, x, x)), unit)
    order = _sorting_order(b, lengths, descending=True)
    paired = b.slice(order, -2, 0, count)
    left = transposed(b, take_rows(b, rotation, order if full else paired))
    right = _orthonormal_columns(b, transposed(b, take_rows(b, x, paired)), full)
    left, right = (right, left) if _is_tall(a) else (left, right)
    return b.cast(left, a.dtype), _as_vector(b, take_rows(b, lengths, paired), a.dtype), b.cast(right, a.dtype)


@lowers("aten.linalg_svd", "aten._linalg_svd")
def svd(
    b: LoweringBuilder, a: Value, full: bool, has_vectors: bool = True, *, driver: str | None = None
) -> tuple[Value, ...]:
    if not has_vectors:
        return b.full((0,), 0, a.dtype), singular_values(b, a), b.full((0,), 0, a.dtype)
    left, values, right = _singular_triples(b, a, full)
    paired = values.shape[-1]
    source = Decomposition(b.origins[-1], paired, dims.maximum(*a.shape[-2:]) if full else paired)
    for vectors in (left, right):
        b.context.signs.add_vectors(source, vectors)
    return left, values, transposed(b, right)


@lowers("aten.svd")
def legacy_svd(b: LoweringBuilder, a: Value, reduced: bool, has_vectors: bool) -> Any:
    if not has_vectors:
        return NotImplemented
    left, values, right = svd(b, a, not reduced)
    return left, values, transposed(b, right)


@lowers("aten.linalg_eigh", "aten._linalg_eigh")
def eigh(b: LoweringBuilder, a: Value, triangle: str, has_vectors: bool = True) -> tuple[Value, Value]:
    if not has_vectors:
        return symmetric_eigenvalues(b, a, triangle), b.full((0,), 0, a.dtype)
    values, rows = _eigenpairs(b, symmetric(b, a, upper=triangle.upper() == "U"))
    order = _sorting_order(b, values, descending=False)
    vectors = b.cast(transposed(b, take_rows(b, rows, order)), a.dtype)
    b.context.signs.add_vectors(Decomposition(b.origins[-1], a.shape[-1], a.shape[-1]), vectors)
    return _as_vector(b, take_rows(b, values, order), a.dtype), vectors


@lowers("aten.linalg_eig", "aten.linalg_eigvals", "aten._linalg_eigvals")
def eig(b: LoweringBuilder, a: Value) -> None:
    raise Unsupported("the order of a general matrix's eigenvalues would not match eager's; eigvalsh does convert")
