"""Standard distributions, drawn in float32 unless float64 is asked for."""

import math
from collections.abc import Sequence

import torch

from tracemark.ir.builder import Builder
from tracemark.ir.dims import Dim
from tracemark.ir.formulas.terms import Term, iterate, where


def uniform(b: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Term:
    """Draw from [0, 1)."""
    return Term(b, b.random_uniform(shape=shape, dtype=dtype if dtype == torch.float64 else torch.float32))


def open_uniform(b: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Term:
    """Draw from (0, 1), so that the logarithm of a draw is neither infinite nor zero."""
    draw = uniform(b, shape, dtype)
    return draw.maximum(torch.finfo(draw.dtype).eps / 4)


def exponential(b: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Term:
    return -open_uniform(b, shape, dtype).log()


def normal(b: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Term:
    """Draw from the standard normal distribution, by the Box-Muller transform."""
    return (exponential(b, shape, dtype) * 2).sqrt() * (uniform(b, shape, dtype) * (2 * math.pi)).cos()


def cauchy(b: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Term:
    return ((open_uniform(b, shape, dtype) - 0.5) * math.pi).tan()


def integers_below(b: Builder, shape: Sequence[Dim], limit: Term) -> Term:
    """Draw integers below an int64 limit. They come from 63 random bits, since float64 has too few digits."""
    high, low = ((uniform(b, shape, torch.float64) * (1 << bits)).to(torch.int64) for bits in (31, 32))
    return (high * 2**32 + low).remainder(limit)


def gamma(concentration: Term) -> Term:
    """Draw by Marsaglia and Tsang's method for `concentration + 1`, and scale back by a power of a uniform draw."""
    shape, dtype = concentration.value.shape, concentration.dtype

    def attempt(cube: Term, is_pending: Term, mode: Term) -> tuple[Term, ...]:
        score = normal(mode.b, shape, dtype)
        candidate = (score / (mode * 9).sqrt() + 1) ** 3
        log_chance = score * score * 0.5 + mode * (1 - candidate + candidate.log())
        is_rejected = (candidate <= 0) | (log_chance < -exponential(mode.b, shape, dtype))
        return where(is_pending, candidate, cube), is_pending & is_rejected, mode

    mode = concentration + 2 / 3
    cube, _, _ = iterate(attempt, lambda cube, is_pending, mode: is_pending, mode.constant(1), mode > 0, mode)
    return mode * cube * uniform(mode.b, shape, dtype) ** concentration.reciprocal()
