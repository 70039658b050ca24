"""Brings attention's bias into the range that kernels in 16 bits, and those of a GPU, can add to a score."""

import torch

from tracemark.ir import Builder, Op, Value

_SWAMPING = -1e8
"""A bias so large that adding a score to it in float32 changes next to nothing."""
_LEAST = -1e30
"""CUDA's memory-efficient kernel scales the biased scores, and gives NaN where a whole block of them overflows."""


def with_moderate_bias(b: Builder, attention: Op, bias: Value) -> tuple[Value, Value]:
    """Return queries, and a finite bias in their dtype, that give the same weights as the op's own with `bias`.

    Softmax ignores a shift of a row, so each row's largest bias becomes 0. A row that was all a huge fill had its
    scores swamped, and weighs its keys alike. Its query therefore becomes 0. Every row must see some key.
    """
    q, _, _, mask = attention.operands
    if mask.dtype != torch.bool:
        peaks = b.reduce_max(bias, axes=(3,))
        bias, q = b.sub(bias, peaks), _rows_scaled(b, q, b.cast(b.less(_SWAMPING, peaks), q.dtype))
    finite = b.clip(bias, lower=max(_LEAST, torch.finfo(q.dtype).min), upper=0.0)
    return q, b.cast(finite, q.dtype)


def _rows_scaled(b: Builder, q: Value, factors: Value) -> Value:
    """Multiply the queries as their projection laid them out, so that no transpose is left over."""
    by_token = b.mul(b.swap_axes(q, 1, 2), b.swap_axes(factors, 1, 2))
    return b.swap_axes(by_token, 1, 2)
