"""Arithmetic notation for elementwise IR, so that a formula reads as it does on paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tracemark.ir.builder import Builder
from tracemark.ir.graph import Value
from tracemark.ir.types import broadcast, is_half

Operand: TypeAlias = "Term | float"


def _operator(kind: str, reflected: bool = False) -> Callable[["Term", Operand], "Term"]:
    def apply(term: "Term", other: Operand) -> "Term":
        return term.build(kind, other, term) if reflected else term.build(kind, term, other)

    return apply


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """A value with its builder. Any op is a method: `x.exp()`, `x.maximum(0)`. `&`, `|` and `~` are for bools."""

    b: Builder
    value: Value

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def build(self, kind: str, *operands: Operand, **attributes: Any) -> "Term":
        values = [one.value if isinstance(one, Term) else one for one in operands]
        return Term(self.b, self.b.build(kind, *values, **attributes).result)

    def __getattr__(self, kind: str) -> Callable[..., "Term"]:
        return lambda *others, **attributes: self.build(kind, self, *others, **attributes)

    def constant(self, number: float) -> "Term":
        """Return a number in this term's dtype."""
        return Term(self.b, self.b.tensor(number, self.dtype))

    def to(self, dtype: torch.dtype) -> "Term":
        return Term(self.b, self.b.cast(self.value, dtype))

    def widened(self) -> "Term":
        """Cast a 16-bit term to float32, as eager does before it computes and rounds once."""
        return self.to(torch.float32) if is_half(self.dtype) else self

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until the model runs")

    def __neg__(self) -> "Term":
        return self.build("neg", self)

    def __abs__(self) -> "Term":
        return self.build("abs", self)

    def __invert__(self) -> "Term":
        return self.build("logical_not", self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")


def where(condition: Term, taken: Operand, otherwise: Operand) -> Term:
    """Choose between two sides, of which at least one is a term.

    ONNX Runtime keeps the sign of a zero only in `otherwise`, so formulas put it there.
    """
    return condition.build("where", condition, taken, otherwise)


def iterate(step: Callable[..., Sequence[Term]], unfinished: Callable[..., Term], *start: Term) -> list[Term]:
    """Replace the state with `step(*state)` until no element of `unfinished(*state)` is true.

    Elements that finish early go on being stepped. The step can read no term from outside the state.
    """
    b, shape = start[0].b, broadcast(*(one.value.shape for one in start))

    def with_verdict(state: Sequence[Term]) -> list[Value]:
        pending = unfinished(*state).to(torch.float32)
        inner = pending.b
        count = inner.reduce_sum(inner.flatten(pending.value), axes=(0,))
        return [inner.greater(inner.reshape(count, ()), 0), *(one.value for one in state)]

    def body(inner: Builder, *state: Value) -> list[Value]:
        return with_verdict(step(*(Term(inner, one) for one in state)))

    enter, *carried = with_verdict([Term(b, b.expand(one.value, shape)) for one in start])
    loop = b.build("while_loop", enter, *carried, regions=[b.region([one.type for one in carried], body)])
    return [Term(b, one) for one in loop.results]
