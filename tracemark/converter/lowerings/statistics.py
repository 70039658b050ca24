"""Variances, log-domain sums, norms, and the distances between the rows of matrices."""

import math
from functools import partial
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, axis_of, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor, float_result_dtype
from tracemark.converter.lowerings.reductions import (
    Axes,
    axes_of,
    reduce,
    reduced_shape,
    require_terms,
    sum_,
    term_count,
)
from tracemark.converter.lowerings.searching import insertion_points
from tracemark.ir import Value, dims
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.creation import INDEX_SCALAR
from tracemark.ir.ops.normalization import mean_and_squares
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import broadcast

_MOST_DIFFERENCES_AT_ONCE = 2**22
_FEWEST_ROWS_FOR_MATMUL = 26
_ALWAYS_MATMUL, _NEVER_MATMUL = 1, 2


def _spread(
    root: bool,
    with_mean: bool,
    b: LoweringBuilder,
    x: Value,
    dim: Axes,
    correction: Scalar | None,
    keepdim: bool = False,
) -> Any:
    if x.dtype.is_complex:
        return NotImplemented
    centre, squares = mean_and_squares(b, b.with_rank(x, 1), axes_of(x, dim) or [0])
    lost = as_tensor(b, 1 if correction is None else correction, squares.dtype)
    freedom = b.maximum(b.sub(term_count(x, dim), lost), 0.0)
    variance = b.div(b.reshape(squares, reduced_shape(x, dim, keepdim)), freedom)
    spread = b.cast(b.sqrt(variance) if root else variance, x.dtype)
    return (spread, b.cast(b.reshape(centre, spread.shape), x.dtype)) if with_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    _lowering = partial(_spread, _name.startswith("std"), _name.endswith("mean"))
    # The flag `unbiased` of the older overloads is a correction of 1 or 0.
    lowers(f"aten.{_name}.correction", f"aten.{_name}.dim")(_lowering)


@lowers("prims.var")
def primitive_var(
    b: LoweringBuilder, x: Value, dim: Axes, correction: float | None, *, output_dtype: torch.dtype | None
) -> Any:
    return _spread(False, False, b, x, dim, correction)


@lowers("aten.logsumexp", "aten.special_logsumexp")
def logsumexp(b: LoweringBuilder, x: Value, dim: Axes, keepdim: bool) -> Any:
    if x.dtype.is_complex:
        return NotImplemented
    dtype = float_result_dtype(x.dtype)
    wide = widened(b, b.cast(x, dtype))
    peak = reduce(b, "reduce_max", wide, dim, keepdim=True)
    # Shifting by an infinite peak would turn it into NaN.
    shift = b.where(b.less(b.abs(peak), math.inf), peak, 0.0)
    total = b.add(b.log(sum_(b, b.exp(b.sub(wide, shift)), dim, keepdim=True)), shift)
    return b.cast(b.reshape(total, reduced_shape(x, dim, keepdim)), dtype)


def _p_norm(b: LoweringBuilder, x: Value, p: float, dim: Axes, keepdim: bool = False) -> Value:
    """Compute the p-norm of real floats, in their own dtype."""
    if p == 0:
        return sum_(b, b.cast(x, torch.bool), dim, keepdim, dtype=x.dtype)
    if term_count(x, dim) == 1:
        return b.reshape(b.abs(x), reduced_shape(x, dim, keepdim))
    if math.isinf(p):
        return reduce(b, "reduce_max" if p > 0 else "reduce_min", b.abs(x), dim, keepdim)
    if p == 1:
        return sum_(b, b.abs(x), dim, keepdim)
    if p == 2:
        return b.build("sqrt", sum_(b, b.mul(x, x), dim, keepdim)).result
    return b.build("pow", sum_(b, b.pow(b.abs(x), float(p)), dim, keepdim), 1 / p).result


@lowers("aten.linalg_vector_norm")
def vector_norm(
    b: LoweringBuilder, x: Value, p: Scalar, dim: Axes, keepdim: bool, *, dtype: torch.dtype | None = None
) -> Value:
    if not isinstance(p, int | float):
        raise Unsupported("the order of a norm must be a constant")
    if p < 0 or p == math.inf:
        require_terms(b, x, dim)
    x = b.cast(x, dtype or x.dtype)
    real = b.call(aten.abs.default, x) if x.dtype.is_complex else x
    return b.cast(_p_norm(b, widened(b, real), p, dim, keepdim), real.dtype)


@lowers("aten.norm")
def norm(
    b: LoweringBuilder,
    x: Value,
    p: Scalar | None,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Value:
    return vector_norm(b, x, 2 if p is None else p, dim, keepdim, dtype=dtype)


def _norms(b: LoweringBuilder, differences: Value, p: float, peak_skips_nan: bool) -> Value:
    if p == 0:
        return sum_(b, b.minimum(b.ceil(b.abs(differences)), 1.0), -1)
    if not math.isinf(p):
        return _p_norm(b, differences, p, -1)
    counted = b.where(b.is_nan(differences), 0.0, differences) if peak_skips_nan else differences
    # Rows without features are no distance apart, though their largest difference is -inf.
    return b.build("maximum", _p_norm(b, counted, p, -1), 0.0).result


def _by_differences(b: LoweringBuilder, x: Value, y: Value, p: float, peak_skips_nan: bool) -> Value:
    """Compute distances from differences, one row of `x` at a time unless the differences are known to be few."""
    batch = broadcast(x.shape[:-2], y.shape[:-2])
    if dims.at_most(dims.product((*batch, x.shape[-2], *y.shape[-2:])), _MOST_DIFFERENCES_AT_ONCE):
        return _norms(b, b.sub(b.unsqueeze(x, -2), b.unsqueeze(y, -3)), p, peak_skips_nan)

    def from_row(inner: LoweringBuilder, row: Value) -> list[Value]:
        point = inner.unsqueeze(inner.gather(x, row, axis=x.rank - 2), -2)
        return [_norms(inner, inner.sub(point, y), p, peak_skips_nan)]

    body = b.region([INDEX_SCALAR], from_row)
    return b.move_axis(b.scan(regions=[body], length=x.shape[-2], rows=(body.results[0].type,)), 0, -2)


@lowers("aten.cdist", "aten._cdist_forward")
def cdist(b: LoweringBuilder, x: Value, y: Value, p: float, mode: int | None) -> Value:
    # A matrix product is faster but loses close pairs to cancellation, so it is used only where torch uses it.
    pair = widened(b, x), widened(b, y)
    has_many_rows = any(dims.at_most(_FEWEST_ROWS_FOR_MATMUL, one.shape[-2]) for one in pair)
    if p == 2 and (mode == _ALWAYS_MATMUL or (mode != _NEVER_MATMUL and has_many_rows)):
        return b.cast(b.call(aten._euclidean_dist.default, *pair), x.dtype)
    return b.cast(_by_differences(b, *pair, p, peak_skips_nan=True), x.dtype)


@lowers("aten.pdist", "aten._pdist_forward")
def pdist(b: LoweringBuilder, x: Value, p: float) -> Value:
    """Return the part of the distance matrix above its diagonal, row by row."""
    count = x.shape[0]
    rows, pairs = b.iota(count), b.iota(count * (count - 1) // 2)
    left_out = b.div(b.mul(b.add(rows, 1), b.add(rows, 2)), 2)
    row_ends = b.sub(b.mul(b.add(rows, 1), count), left_out)
    positions = b.add(pairs, b.gather(left_out, insertion_points(b, row_ends, pairs, right=True), axis=0))
    distances = _by_differences(b, x, x, p, peak_skips_nan=False)
    return b.build("gather", b.flatten(distances), positions, axis=0).result


@lowers("aten.diff")
def diff(b: LoweringBuilder, x: Value, n: int, dim: int, prepend: Value | None, append: Value | None) -> Value:
    axis = axis_of(x, dim)
    if n and (prepend is not None or append is not None):
        x = b.call(aten.cat.default, [one for one in (prepend, x, append) if one is not None], axis)
    for _ in range(n):
        length = dims.maximum(x.shape[axis] - 1, 0)
        later, earlier = b.slice(x, axis, x.shape[axis] - length, x.shape[axis]), b.slice(x, axis, 0, length)
        x = b.call(aten.logical_xor.default if x.dtype == torch.bool else aten.sub.Tensor, later, earlier)
    return x
