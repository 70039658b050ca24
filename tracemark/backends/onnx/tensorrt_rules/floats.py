"""Float ops that TensorRT has, but rounds differently enough to matter."""

import math

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.formulas.terms import Term, iterate, where
from tracemark.ir.matching import uniform

RULES = Rules()


@RULES.on("fmod")
def divide_at_length(b: Builder, op: Op) -> Value | None:
    """TensorRT subtracts a rounded quotient's multiple, which makes 1 % 0.1 zero. Long division never rounds."""
    divisor = uniform(op.operands[1])
    if isinstance(divisor, float) and abs(divisor) >= 1 and abs(math.frexp(divisor)[0]) == 0.5:
        return None
    x, y = (Term(b, one).widened() for one in op.operands)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)

    def step(rest: Term, multiple: Term, least: Term) -> tuple[Term, ...]:
        is_short = multiple * 2 <= rest
        rest = where(~is_short & (multiple <= rest), rest - multiple, rest)
        return rest, where(is_short, multiple * 2, (multiple / 2).maximum(least)), least

    least = where(is_defined, abs(y), 1)
    rest = iterate(step, lambda rest, multiple, least: rest >= least, where(is_defined, abs(x), 0), least, least)[0]
    signed = where(x > 0, rest, where(x < 0, -rest, x))
    return where(~is_defined, math.nan, signed).to(op.result.dtype).value
