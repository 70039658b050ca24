"""Variances, norms and log-domain sums."""

import math
from functools import partial
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Scalar, as_tensor, floating
from tracemark.converter.lowerings.reductions import (
    Axes,
    axes_of,
    reduce,
    reduced_shape,
    require_terms,
    sum_,
    term_count,
)
from tracemark.ir import Value
from tracemark.ir.ops.activations import widened
from tracemark.ir.ops.normalization import mean_and_squares
from tracemark.ir.refusals import Unsupported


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
    dtype = floating(x.dtype)
    wide = widened(b, b.cast(x, dtype))
    peak = reduce(b, "reduce_max", wide, dim, keepdim=True)
    # Shifting by an infinite peak would turn it into NaN.
    shift = b.where(b.less(b.abs(peak), math.inf), peak, 0.0)
    total = b.add(b.log(sum_(b, b.exp(b.sub(wide, shift)), dim, keepdim=True)), shift)
    return b.cast(b.reshape(total, reduced_shape(x, dim, keepdim)), dtype)


def p_norm(b: LoweringBuilder, x: Value, p: float, dim: Axes, keepdim: bool = False) -> Value:
    """For real floats, in their own dtype."""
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
    return b.cast(p_norm(b, widened(b, real), p, dim, keepdim), real.dtype)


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
