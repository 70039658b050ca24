"""Rewrites the ops on 8-bit floats. Runtimes at most cast them, and some do not even that."""

import math

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.matching import REARRANGING, producer
from tracemark.ir.types import is_float8
from tracemark.passes.folding import folded

FLOAT8_OPSET = 19
"""The first opset with 8-bit floats."""

MOVING_RULES = Rules()

_MOVING = (*REARRANGING, "gather")


@MOVING_RULES.on(*_MOVING, "concat", "where")
def move_wide(b: Builder, op: Op) -> Value | None:
    """Replace an op that moves 8-bit floats about with one that moves float32, between casts."""
    if not is_float8(dtype := op.result.dtype):
        return None
    operands = [b.cast(one, torch.float32) if one.dtype == dtype else one for one in op.operands]
    return b.cast(b.build(op.kind, *operands, **op.attributes).result, dtype)


@MOVING_RULES.on("cast")
def skip_second_rounding(b: Builder, op: Op) -> Value | None:
    """Replace a round trip through 8-bit floats with nothing, if the numbers have come from them."""
    narrowing = producer(op.operands[0], "cast")
    if not narrowing or not is_float8(narrowing.result.dtype):
        return None
    source = narrowing.operands[0]
    while move := producer(source, *_MOVING):
        source = move.operands[0]
    widening = producer(source, "cast")
    is_exact = widening and widening.operands[0].dtype == narrowing.result.dtype and source.dtype == torch.float32
    return b.cast(narrowing.operands[0], op["dtype"]) if is_exact else None


AVOIDING_RULES = Rules(MOVING_RULES)
"""The rules for a target that cannot cast 8-bit floats either."""


@AVOIDING_RULES.on("cast")
def skip_float8_tensor(b: Builder, op: Op) -> Value | None:
    """Replace `cast` from 8-bit floats with a wider constant, or with arithmetic that rounds as eager does."""
    (x,) = op.operands
    if not is_float8(x.dtype):
        return None
    if constant := folded(op.result):
        return b.constant(constant)
    narrowing = producer(x, "cast")
    if not narrowing or x.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
        return None
    return _rounded(Term(b, narrowing.operands[0]).to(torch.float32), x.dtype).to(op["dtype"]).value


def _rounded(x: Term, dtype: torch.dtype) -> Term:
    """Round to the nearest multiple of the gap between the numbers of `dtype` that lie around `x`."""
    limits = torch.finfo(dtype)
    least, most = (math.frexp(one)[1] - 1 for one in (limits.smallest_normal, limits.max))
    gaps = torch.tensor([2.0**power * limits.eps for power in range(least, most + 1)], dtype=x.dtype, device="cpu")
    # The logarithm errs only next to a power of two, to which either gap rounds.
    size = where(abs(x) > limits.smallest_normal, abs(x), limits.smallest_normal)
    places = (size.log() / math.log(2) - least).clip(lower=0.0, upper=float(most - least)).floor().to(torch.int64)
    gap = Term(x.b, x.b.gather(x.b.constant(gaps), places.value, axis=0))
    nearest = (x / gap).round() * gap
    if dtype == torch.float8_e4m3fn:  # which has no infinity
        return nearest.clip(lower=limits.min, upper=limits.max)
    return where(abs(nearest) > limits.max, nearest * math.inf, nearest)
