"""Reductions over axes."""

from collections.abc import Sequence
from functools import partial

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, axis_of, lowers
from tracemark.converter.promotion import is_inexact
from tracemark.ir import Value


def reduce(b: LoweringBuilder, kind: str, x: Value, dim: int | Sequence[int] | None, keepdim: bool) -> Value:
    """No axis, or an empty list of them, means all."""
    if not x.rank:
        return x
    axes = sorted(axis_of(x, one) for one in ([dim] if isinstance(dim, int) else dim or range(x.rank)))
    reduced = b.build(kind, x, axes=axes).result
    return reduced if keepdim else b.reshape(reduced, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _accumulate(
    kind: str,
    b: LoweringBuilder,
    x: Value,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None,
) -> Value:
    return reduce(b, kind, b.cast(x, dtype or (x.dtype if is_inexact(x.dtype) else torch.int64)), dim, keepdim)


lowers(aten.sum)(partial(_accumulate, "reduce_sum"))
lowers(aten.mean)(partial(_accumulate, "reduce_mean"))
