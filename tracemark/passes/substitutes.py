"""Elementwise ops rebuilt from others, at full precision, for the dtypes that cannot be widened to a kernel's."""

from collections.abc import Callable

from tracemark.ir.formulas import error_function, integers, trigonometry
from tracemark.ir.formulas.terms import Term
from tracemark.ir.matching import uniform


def _integer_power(base: Term, exponent: Term) -> Term:
    number = uniform(exponent.value)
    if isinstance(number, int) and number > 0 and not exponent.value.rank:
        return integers.fixed_power(base, number)
    return integers.power(base, exponent)


SUBSTITUTES: dict[str, Callable[..., Term]] = {
    "relu": lambda x: x.maximum(0),
    "pow": _integer_power,
    "erf": error_function.erf,
    **{
        kind: getattr(trigonometry, kind)
        for kind in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
}
