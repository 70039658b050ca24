"""Random tensors and dropout. They have eager's distributions, but not its sequence of numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tracemark.converter.fx.schemas import aten
from tracemark.converter.importer.lowering import Lowering, LoweringBuilder, lowers
from tracemark.converter.importer.promotion import Argument, Scalar, result_dtype
from tracemark.converter.lowerings.checks import require_all, require_between
from tracemark.converter.lowerings.functions import term
from tracemark.ir import Dim, Value
from tracemark.ir.formulas import distributions
from tracemark.ir.formulas.elementary import log1p
from tracemark.ir.formulas.terms import Term, where
from tracemark.ir.refusals import Unsupported
from tracemark.ir.types import broadcast, is_half

_Function = TypeVar("_Function", bound=Lowering)

_LARGEST_INT64 = torch.iinfo(torch.int64).max


def _draws(*targets: object) -> Callable[[_Function], _Function]:
    """Register a lowering as `lowers` does, for an operator that may be given a generator, which is refused."""

    def add(lowering: _Function) -> _Function:
        def without_generator(b: LoweringBuilder, *args: Any, generator: object = None, **kwargs: Any) -> Any:
            if generator is not None:
                raise Unsupported("a torch.Generator cannot be exported; pass the random tensor in as an input")
            return lowering(b, *args, **kwargs)

        lowers(*targets)(without_generator)
        return lowering

    return add


def _affine(draw: Term, offset: Argument, scale: Argument) -> Term:
    return draw * term(draw.b, scale, draw.dtype) + term(draw.b, offset, draw.dtype)


def _real(dtype: torch.dtype | None) -> torch.dtype:
    if dtype and dtype.is_complex:
        raise Unsupported("it draws complex numbers; draw the real and imaginary parts instead")
    return dtype or torch.get_default_dtype()


@_draws("aten.rand")
def rand(b: LoweringBuilder, shape: Sequence[Dim], *, dtype: torch.dtype | None) -> Value:
    dtype = _real(dtype)
    draw = distributions.uniform(b, shape, dtype)
    if is_half(dtype):
        # Rounding to the nearest could give 1.
        steps = 2 / torch.finfo(dtype).eps
        draw = (draw * steps).floor() / steps
    return draw.to(dtype).value


@_draws("aten.rand_like")
def rand_like(b: LoweringBuilder, x: Value, *, dtype: torch.dtype | None) -> Value:
    return rand(b, x.shape, dtype=dtype or x.dtype)


@_draws("aten.uniform")
def uniform(b: LoweringBuilder, x: Value, low: Scalar, high: Scalar) -> Value:
    start, stop = (term(b, bound, _real(x.dtype)) for bound in (low, high))
    draw = (distributions.uniform(b, x.shape, x.dtype) * (stop - start) + start).to(x.dtype)
    return where(draw < stop.to(x.dtype), draw, start.to(x.dtype)).value


@_draws("aten.normal.float_float")
def normal_of_shape(
    b: LoweringBuilder, mean: Argument, deviation: Argument, shape: Sequence[Dim], *, dtype: torch.dtype | None
) -> Value:
    dtype = _real(dtype)
    return _affine(distributions.normal(b, shape, dtype), mean, deviation).to(dtype).value


@_draws("aten.normal")
def normal(b: LoweringBuilder, mean: Argument, deviation: Argument) -> Value:
    if isinstance(deviation, Value):
        require_all(b, b.less_equal(0, deviation), "expected standard deviations of at least 0")
    shape = broadcast(*(one.shape for one in (mean, deviation) if isinstance(one, Value)))
    return normal_of_shape(b, mean, deviation, shape, dtype=result_dtype(mean, deviation))


@_draws("aten.normal_", "aten.normal_functional")
def fill_normal(b: LoweringBuilder, x: Value, mean: Scalar, deviation: Scalar) -> Value:
    return normal_of_shape(b, mean, deviation, x.shape, dtype=x.dtype)


@_draws("aten.randn")
def randn(b: LoweringBuilder, shape: Sequence[Dim], *, dtype: torch.dtype | None) -> Value:
    return distributions.normal(b, shape, _real(dtype)).to(_real(dtype)).value


@_draws("aten.randn_like")
def randn_like(b: LoweringBuilder, x: Value, *, dtype: torch.dtype | None) -> Value:
    return randn(b, x.shape, dtype=dtype or x.dtype)


@_draws("aten.log_normal")
def log_normal(b: LoweringBuilder, x: Value, mean: Scalar, deviation: Scalar) -> Value:
    return _affine(distributions.normal(b, x.shape, x.dtype), mean, deviation).exp().to(x.dtype).value


@_draws("aten.cauchy")
def cauchy(b: LoweringBuilder, x: Value, median: Scalar, scale: Scalar) -> Value:
    return _affine(distributions.cauchy(b, x.shape, x.dtype), median, scale).to(x.dtype).value


@_draws("aten.exponential")
def exponential(b: LoweringBuilder, x: Value, rate: Scalar) -> Value:
    draw = distributions.exponential(b, x.shape, x.dtype)
    return (draw / term(b, rate, draw.dtype)).to(x.dtype).value


@_draws("aten.geometric")
def geometric(b: LoweringBuilder, x: Value, chance: Scalar) -> Value:
    draw = distributions.exponential(b, x.shape, x.dtype)
    return (draw / -log1p(-term(b, chance, draw.dtype))).ceil().to(x.dtype).value


@_draws("aten.bernoulli")
def bernoulli(b: LoweringBuilder, x: Value, chance: Argument | None = None) -> Value:
    chance = x if chance is None else chance
    if isinstance(chance, Value):
        require_between(b, chance, 0, 1, "expected probabilities from 0 to 1")
    draw = distributions.uniform(b, x.shape, x.dtype)
    return (draw < term(b, chance, draw.dtype)).to(x.dtype).value


@_draws("aten.randint")
def randint(b: LoweringBuilder, *arguments: Any, dtype: torch.dtype | None) -> Value:
    *bounds, shape = arguments
    low, high = (0, *bounds)[-2:]
    if isinstance(low, int) and isinstance(high, int) and high - low > _LARGEST_INT64:
        raise Unsupported("its range holds more numbers than int64 can count")
    start, stop = (term(b, bound, torch.int64) for bound in (low, high))
    return (distributions.integers_below(b, shape, stop - start) + start).to(dtype or torch.int64).value


@_draws("aten.randint_like")
def randint_like(b: LoweringBuilder, x: Value, *bounds: Argument, dtype: torch.dtype | None) -> Value:
    return randint(b, *bounds, x.shape, dtype=dtype or x.dtype)


@_draws("aten.random.default", "aten.random.to")
def fill_integers(b: LoweringBuilder, x: Value, high: Dim | None = None) -> Value:
    # With no upper bound, the draws reach the largest number up to which the dtype holds every integer.
    if high is None and x.dtype.is_floating_point:
        high = int(2 / torch.finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max + 1, _LARGEST_INT64)
    return randint(b, high, x.shape, dtype=x.dtype)


@_draws("aten.randperm")
def randperm(b: LoweringBuilder, length: Dim, *, dtype: torch.dtype | None) -> Value:
    keys = distributions.uniform(b, (length,), torch.float64)
    return b.cast(b.call(aten.argsort.default, keys.value), dtype or torch.int64)


@_draws("aten.multinomial")
def multinomial(b: LoweringBuilder, x: Value, count: Dim, replacement: bool) -> Any:
    weights = term(b, x, x.dtype)
    totals = Term(b, b.reduce_sum(where(weights < 0, math.nan, weights).value, axes=(x.rank - 1,)))
    is_valid = b.call(aten.all.default, ((totals > 0) & (totals < math.inf)).value)
    b.require(is_valid, message="expected probabilities that are finite, not negative and not all zero")
    if replacement and count != 1:
        edges = Term(b, b.call(aten.cumsum.default, b.cast(x, torch.float64), -1))
        draws = distributions.uniform(b, (*x.shape[:-1], count), torch.float64)
        total = b.slice(edges.value, x.rank - 1, x.shape[-1] - 1, x.shape[-1])
        return b.call(aten.searchsorted.Tensor, edges.value, b.mul(draws.value, total), right=True)
    # Of exponential clocks with these rates, each is the next to ring with a chance in proportion to its rate.
    earliness = weights / distributions.exponential(b, x.shape, x.dtype)
    return b.call(aten.topk.default, earliness.value, count)[1]


@lowers("aten._standard_gamma")
def standard_gamma(b: LoweringBuilder, concentration: Value, generator: None) -> Value:
    draw = distributions.gamma(term(b, concentration, torch.float64))
    return draw.maximum(torch.finfo(concentration.dtype).smallest_normal).to(concentration.dtype).value


@lowers(
    *("aten.dropout", "aten.feature_dropout", "aten.alpha_dropout", "aten.feature_alpha_dropout"),
    *("aten.dropout_", "aten.feature_dropout_", "aten.alpha_dropout_", "aten.feature_alpha_dropout_"),
)
def dropout(b: LoweringBuilder, x: Value, p: float, train: bool) -> Any:
    if not train or p == 0:
        return x
    warn_of_training(b, "dropout is active")
    return NotImplemented


@lowers("aten.native_dropout")
def native_dropout(b: LoweringBuilder, x: Value, chance: float, train: bool | None) -> tuple[Value, Value]:
    if train is False or chance == 0:
        return x, b.full(x.shape, True, torch.bool)
    warn_of_training(b, "dropout is active")
    is_kept, wide = distributions.uniform(b, x.shape, x.dtype) >= chance, Term(b, x).widened()
    return (wide * is_kept.to(wide.dtype) * (1 / (1 - chance) if chance < 1 else 0)).to(x.dtype).value, is_kept.value


@lowers("aten.rrelu", "aten.rrelu_")
def rrelu(b: LoweringBuilder, x: Value, lower: float, upper: float, training: bool, generator: None) -> Value:
    if not training:
        return b.build("leaky_relu", x, alpha=(lower + upper) / 2).result
    warn_of_training(b, "RReLU draws its slopes at random")
    return b.build("prelu", x, uniform(b, x, lower, upper)).result


def warn_of_training(b: LoweringBuilder, symptom: str) -> None:
    b.warn("training", f"{symptom}, so the model seems to be in training mode; call .eval() before exporting it")
