"""Logarithms, exponentials and angles, in forms that neither overflow nor cancel."""

import math

from tracemark.ir.formulas.arithmetic import copysign, is_inf, signbit
from tracemark.ir.formulas.terms import Term, where


def log1p(x: Term) -> Term:
    """Return `log(1 + x)`. Its ratio to `x` varies slowly, so it is taken at the part of `x` that survives the sum."""
    total = x + 1
    survivor = total - 1
    return where((abs(survivor) > 0) & (x < math.inf), total.log() * (x / survivor), x)


def expm1(x: Term) -> Term:
    return where(abs(x) > 0.5, x.exp() - 1, (x * 0.5).tanh() * (x.exp() + 1))


def _log_in_base(x: Term, base: float) -> Term:
    """Return a logarithm that is exact on powers of the base, because models round the result."""
    estimate = x.log() / math.log(base)
    nearest = estimate.round()
    return where((base**nearest).equal(x), nearest, estimate)


def log2(x: Term) -> Term:
    return _log_in_base(x, 2)


def log10(x: Term) -> Term:
    return _log_in_base(x, 10)


def exp2(x: Term) -> Term:
    return 2**x


def cbrt(x: Term) -> Term:
    return copysign(abs(x) ** (1 / 3), x)


def softplus(x: Term) -> Term:
    return x.maximum(0) + log1p((-abs(x)).exp())


def _gap(x: Term, y: Term) -> Term:
    """Return `abs(x - y)`, but zero between equal infinities."""
    return where(x.equal(y), 0, abs(x - y))


def logaddexp(x: Term, y: Term) -> Term:
    return x.maximum(y) + log1p((-_gap(x, y)).exp())


def logaddexp2(x: Term, y: Term) -> Term:
    return x.maximum(y) + log1p(exp2(-_gap(x, y))) / math.log(2)


def xlogy(x: Term, y: Term) -> Term:
    return where(x.equal(0) & ~y.is_nan(), 0, x * y.log())


def xlog1py(x: Term, y: Term) -> Term:
    return where(x.equal(0) & ~y.is_nan(), 0, x * log1p(y))


def entropy(x: Term) -> Term:
    return where(x < 0, -math.inf, xlogy(-x, x))


def _slope(rise: Term, run: Term) -> Term:
    """Return `rise / run` of magnitudes, which is 0 for two zeros and 1 for two infinities."""
    return where(rise.equal(run), (rise > 0).to(rise.dtype), rise / run)


def hypot(x: Term, y: Term) -> Term:
    longer = abs(x).maximum(abs(y))
    ratio = _slope(abs(x).minimum(abs(y)), longer)
    return where(is_inf(x) | is_inf(y), math.inf, longer * (ratio * ratio + 1).sqrt())


def atan2(y: Term, x: Term) -> Term:
    acute = _slope(abs(y), abs(x)).atan()
    return copysign(where(signbit(x), math.pi - acute, acute), y)


def sinc(x: Term) -> Term:
    angle = x * math.pi
    return where(x.equal(0), 1, angle.sin() / angle)


def lerp(start: Term, end: Term, weight: Term) -> Term:
    """Interpolate from the nearer end, so that both ends are exact."""
    near_start = abs(weight) < 0.5
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)
