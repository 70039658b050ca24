"""Activation functions."""

from functools import partial

import torch

from tracemark.converter.lowering import LoweringBuilder, aten, axis_of, lowers
from tracemark.ir import Value


@lowers(aten.relu)
def relu(b: LoweringBuilder, x: Value) -> Value:
    return b.build("relu", x).result


@lowers(aten.gelu)
def gelu(b: LoweringBuilder, x: Value, *, approximate: str) -> Value:
    return b.build("gelu", x, approximate=approximate).result


@lowers(aten.silu)
def silu(b: LoweringBuilder, x: Value) -> Value:
    return b.build("mul", x, b.sigmoid(x)).result


def _softmax(kind: str, b: LoweringBuilder, x: Value, dim: int, dtype: torch.dtype | bool | None) -> Value:
    """The private overloads have a flag for float32 where the public ones have a dtype."""
    x = b.cast(x, torch.float32 if dtype is True else dtype or x.dtype)
    return b.reshape(b.build(kind, b.with_rank(x, max(x.rank, 1)), axis=axis_of(x, dim)).result, x.shape)


lowers(aten.softmax.int, aten._softmax)(partial(_softmax, "softmax"))
lowers(aten.log_softmax.int, aten._log_softmax)(partial(_softmax, "log_softmax"))
