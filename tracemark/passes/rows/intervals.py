"""Bounds the elements of an op's result, given bounds on those of its operands.

One thing is assumed, since no graph can show it: a layer gives *ordinary* numbers, which are at most 10^8 in size,
unless it is given some that are infinite or nearly so.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from tracemark.ir import Op, Value
from tracemark.ir.constants import Constant
from tracemark.ir.types import is_integer
from tracemark.signatures.signature import ORDINARY_SIZE

_NEAR_OVERFLOW = 1e30
_MOST_READ = 1 << 22
"""The most elements of a constant that are read to find its bounds."""


class Interval(NamedTuple):
    """Inclusive bounds. A bool is 0 or 1, and only `ANYTHING` can hold a NaN."""

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf

    @property
    def is_tame(self) -> bool:
        """Whether a layer can take such numbers, which it cannot a mask's lowest float."""
        return max(-self.low, self.high) < _NEAR_OVERFLOW


ANYTHING = Interval(-math.inf, math.inf)
ORDINARY = Interval(-ORDINARY_SIZE, ORDINARY_SIZE)
ZERO, ONE, FRACTION = Interval(0, 0), Interval(1, 1), Interval(0, 1)


def hull(parts: Iterable[Interval]) -> Interval:
    lows, highs = zip(*parts, strict=True)
    return Interval(min(lows), max(highs))


def unknown(dtype: torch.dtype, floats: Interval = ANYTHING) -> Interval:
    """Return bounds for a tensor of which only the dtype is known."""
    if is_integer(dtype):
        return Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return FRACTION if dtype == torch.bool else floats


def of_constant(constant: Constant) -> Interval:
    if not 0 < constant.numel <= _MOST_READ:
        return unknown(constant.type.dtype)
    tensor = constant.tensor()
    return _spanning(*(one.item() for one in (tensor if tensor.dtype == torch.int64 else tensor.double()).aminmax()))


def of_result(op: Op, result: Value, operands: list[Interval]) -> Interval:
    """Return bounds on a result. The operands' bounds must be on all that an element of it reads."""
    rule = _RULES.get(op.kind)
    found = rule(op, *operands) if rule and result is op.results[0] else None
    if found is None:
        return unknown(result.dtype, ORDINARY if all(one.is_tame for one in operands) else ANYTHING)
    if result.dtype.is_floating_point:
        return _rounded(found, result.dtype)
    limits = unknown(result.dtype)
    return found if hull([found, limits]) == limits else limits  # Integers wrap around.


def _spanning(*numbers: float) -> Interval:
    return ANYTHING if any(map(math.isnan, numbers)) else Interval(min(numbers), max(numbers))


def _rounded(bounds: Interval, dtype: torch.dtype) -> Interval:
    """Round the bounds as the op rounds its results. Ordinary numbers are not taken to overflow a narrow float."""
    is_kept = dtype.itemsize < 4 and bounds.low < bounds.high and bounds.is_tame
    rounded = torch.tensor(bounds, dtype=torch.float64).to(dtype).tolist()
    return _spanning(
        *(old if is_kept and not math.isfinite(new) else new for old, new in zip(bounds, rounded, strict=True))
    )


def _corners(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    return _spanning(*(function(x, y) for x in a for y in b))


def _clamped(x: Interval, lower: float, upper: float) -> Interval:
    return Interval(*(max(lower, min(one, upper)) for one in x))


def _has_zero(x: Interval) -> bool:
    return x.low <= 0 <= x.high


def _add(op: Op, a: Interval, b: Interval) -> Interval:
    return _corners(operator.add if op.kind == "add" else operator.sub, a, b)


def _multiply(op: Op, a: Interval, b: Interval) -> Interval:
    if op.operands[0] is op.operands[1]:
        a = b = _magnitude(op, a)
    return product(a, b)


def product(a: Interval, b: Interval) -> Interval:
    is_undefined = (_has_zero(a) and not b.is_finite) or (_has_zero(b) and not a.is_finite)
    return ANYTHING if is_undefined else _corners(operator.mul, a, b)


def _divide(op: Op, *operands: Interval) -> Interval | None:
    a, b = (ONE, *operands)[-2:]
    if is_integer(op.result.dtype):
        return None
    if _has_zero(b) or not (a.is_finite and b.is_finite):
        return ANYTHING
    exact = _corners(operator.truediv, a, b)
    # A small number that guards the divisor is no sign that the quotient is huge.
    is_guarded = b.low < b.high and hull([a, ORDINARY]) == ORDINARY
    return _clamped(exact, *ORDINARY) if is_guarded else exact


def _magnitude(op: Op, x: Interval) -> Interval:
    return x if x == ANYTHING else Interval(max(x.low, -x.high, 0), max(-x.low, x.high))


def _power(op: Op, x: Interval, exponent: Interval) -> Interval | None:
    is_natural = exponent.low == exponent.high and exponent.low >= 0 and exponent.low % 1 == 0
    if is_integer(op.result.dtype):
        return None
    if not (x.is_tame and exponent.is_tame and (is_natural or x.low > 0 or (x.low == 0 and exponent.low >= 0))):
        return ANYTHING
    if x == ZERO and exponent.low > 0:
        return ZERO
    return Interval(0, ORDINARY_SIZE) if x.low >= 0 or exponent.low % 2 == 0 else ORDINARY


def _exp(op: Op, x: Interval) -> Interval:
    if x.high == math.inf:
        return ANYTHING
    return ZERO if x.high < -1000 else FRACTION if x.high <= 0 else Interval(0, ORDINARY_SIZE)


def _extreme(op: Op, *operands: Interval) -> Interval:
    a, b = (*operands, ZERO)[:2]
    pick = min if op.kind == "minimum" else max
    return ANYTHING if ANYTHING in (a, b) else Interval(pick(a.low, b.low), pick(a.high, b.high))


def _clip(op: Op, x: Interval) -> Interval:
    return x if x == ANYTHING else _clamped(x, op["lower"], op["upper"])


def _cast(op: Op, x: Interval) -> Interval | None:
    if op.result.dtype == torch.bool:
        return ZERO if x == ZERO else FRACTION if _has_zero(x) else ONE
    if is_integer(op.result.dtype):
        return Interval(math.trunc(x.low), math.trunc(x.high)) if x.is_finite else None
    return x


def _compare(op: Op, a: Interval, b: Interval) -> Interval:
    if ANYTHING in (a, b):
        return FRACTION
    if op.kind == "equal":
        return ZERO if a.high < b.low or b.high < a.low else ONE if a.low == a.high and a == b else FRACTION
    holds = operator.lt if op.kind == "less" else operator.le
    return Interval(holds(a.high, b.low), holds(a.low, b.high))


def _sum(op: Op, x: Interval) -> Interval | None:
    """Keep the sign of the terms. There may be none of them."""
    limits = unknown(op.result.dtype, ORDINARY)
    return Interval(limits.low * (x.low < 0), limits.high * (x.high > 0)) if x.is_tame else None


def _on_domain(is_defined: Callable[[Interval], bool], values: Interval) -> Callable[[Op, Interval], Interval]:
    return lambda op, x: values if x != ANYTHING and is_defined(x) else ANYTHING


_RULES: dict[str, Callable[..., Interval | None]] = {
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("div", "reciprocal"), _divide),
    **dict.fromkeys(("minimum", "maximum", "relu"), _extreme),
    **dict.fromkeys(("equal", "less", "less_equal"), _compare),
    **dict.fromkeys(("reduce_sum", "reduce_mean", "cumsum"), _sum),
    **dict.fromkeys(("reshape", "transpose", "expand", "slice", "flip", "check_indices"), lambda op, x: x),
    **dict.fromkeys(("reduce_max", "reduce_min", "top_k"), lambda op, x: x),
    **dict.fromkeys(("gather", "gather_elements", "gather_nd"), lambda op, x, indices: x),
    **dict.fromkeys(("concat", "pad", "border_pad"), lambda op, *parts: hull(parts)),
    **dict.fromkeys(("tanh", "erf"), _on_domain(lambda x: True, Interval(-1, 1))),
    **dict.fromkeys(("asin", "acos", "atanh", "acosh", "fmod"), lambda op, *operands: ANYTHING),
    "sigmoid": _on_domain(lambda x: True, FRACTION),
    "softmax": _on_domain(lambda x: x.is_finite, FRACTION),
    "log": _on_domain(lambda x: x.low > 0 and x.is_finite, ORDINARY),
    "sqrt": lambda op, x: Interval(*map(math.sqrt, x)) if x.low >= 0 else ANYTHING,
    "neg": lambda op, x: Interval(-x.high, -x.low),
    "logical_not": lambda op, x: Interval(1 - x.high, 1 - x.low),
    "logical_and": lambda op, a, b: Interval(min(a.low, b.low), min(a.high, b.high)),
    "logical_or": lambda op, a, b: Interval(max(a.low, b.low), max(a.high, b.high)),
    "bitwise_and": lambda op, a, b: ZERO if ZERO in (a, b) else None,
    "where": lambda op, test, a, b: a if test == ONE else b if test == ZERO else hull([a, b]),
    "abs": _magnitude,
    "cast": _cast,
    "clip": _clip,
    "exp": _exp,
    "mul": _multiply,
    "pow": _power,
}
