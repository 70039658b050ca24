"""Powers and exponentials of matrices."""

import math
from typing import Any

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import LoweringBuilder, lowers
from tracemark.converter.lowerings.linalg.matrices import identity, repeat, repeat_while
from tracemark.converter.lowerings.reductions import any_
from tracemark.ir import Value

_TAYLOR_TERMS = 18
"""The length of the series. At a norm of at most 1, the next term is below float64's precision."""


@lowers("aten.linalg_matrix_power", "aten.matrix_power")
def power(b: LoweringBuilder, a: Value, exponent: int) -> Any:
    if exponent < 0:
        return power(b, b.call(aten.linalg_inv.default, a), -exponent)
    if exponent < 2:
        return a if exponent else identity(b, a)
    even = power(b, b.matmul(a, a), exponent // 2)
    return b.matmul(even, a) if exponent % 2 else even


@lowers("aten.linalg_matrix_exp")
def exponential(b: LoweringBuilder, a: Value) -> Any:
    # Every squaring doubles the error, so the work is done in float64.
    return b.exp(a) if a.shape[-1] in (0, 1) else b.cast(_scale_and_square(b, b.cast(a, torch.float64)), a.dtype)


def _scale_and_square(b: LoweringBuilder, a: Value) -> Value:
    """Halve each matrix until its Taylor series converges fast, then square the sum as many times."""
    norm = b.reduce_sum(b.abs(a), axes=(a.rank - 2, a.rank - 1))
    is_finite = b.less(norm, math.inf)
    halvings = b.where(is_finite, b.ceil(b.div(b.log(b.maximum(norm, 1)), math.log(2))), 0)
    small, one = b.where(is_finite, b.div(a, b.pow(2, halvings)), math.nan), identity(b, a)

    def add_term(b: LoweringBuilder, step: Value, total: Value) -> list[Value]:
        return [b.add(one, b.div(b.matmul(small, total), b.cast(b.sub(_TAYLOR_TERMS, step), torch.float64)))]

    def square(b: LoweringBuilder, total: Value, owed: Value) -> list[Value]:
        total = b.where(b.greater(owed, 0), b.matmul(total, total), total)
        return [any_(b, b.greater(owed, 1)), total, b.sub(owed, 1)]

    (series,) = repeat(b, _TAYLOR_TERMS, add_term, one)
    return repeat_while(b, any_(b, b.greater(halvings, 0)), square, series, halvings)[0]
