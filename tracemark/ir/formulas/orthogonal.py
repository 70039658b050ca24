"""Orthogonal polynomials, by their three-term recurrences."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tracemark.ir.formulas.terms import Term, iterate, where
from tracemark.ir.matching import uniform_number

_MOST_UNROLLED = 32


@dataclass(frozen=True)
class Family:
    linear: Callable[[Term], Term]
    """The member of degree 1. That of degree 0 is 1."""
    following: Callable[[Term, Term, Term, Term], Term]
    """The member of degree `k + 1`, from `x`, `k` and the members of degrees `k` and `k - 1`."""

    def __call__(self, x: Term, degree: Term) -> Term:
        """Evaluate the member of a degree. A degree is rounded towards zero, and a negative one gives 0."""
        whole = degree.to(torch.int64)
        return where(
            whole < 1, whole.equal(0).to(x.dtype), self._of_positive_degree(x, whole, uniform_number(degree.value))
        )

    def _of_positive_degree(self, x: Term, degree: Term, known_degree: object) -> Term:
        current, previous = self.linear(x), x.constant(1)
        if isinstance(known_degree, float) and abs(known_degree) <= _MOST_UNROLLED:
            for k in range(1, int(known_degree)):
                current, previous = self.following(x, x.constant(k), current, previous), current
            return current

        def unfinished(current: Term, previous: Term, k: Term, degree: Term, x: Term) -> Term:
            return (k < degree) & ~current.is_nan()

        def advance(current: Term, previous: Term, k: Term, degree: Term, x: Term) -> tuple[Term, ...]:
            following = self.following(x, k.to(x.dtype), current, previous)
            return where(k < degree, following, current), current, k + 1, degree, x

        return iterate(advance, unfinished, current, previous, degree.constant(1), degree, x)[0]


def _chebyshev(linear: Callable[[Term], Term]) -> Family:
    return Family(linear, lambda x, k, current, previous: x * 2 * current - previous)


def _hermite(scale: int) -> Callable[[Term, Term], Term]:
    family = Family(lambda x: x * scale, lambda x, k, current, previous: x * scale * current - k * scale * previous)

    def up_to_limit(x: Term, degree: Term) -> Term:
        # Eager gives NaN for the degrees at which it expects an overflow.
        limit = 512 if x.dtype == torch.float64 else 128
        return where(degree.to(torch.int64) > limit, math.nan, family(x, degree))

    return up_to_limit


CHEBYSHEV = {
    "t": _chebyshev(lambda x: x),
    "u": _chebyshev(lambda x: x * 2),
    "v": _chebyshev(lambda x: x * 2 - 1),
    "w": _chebyshev(lambda x: x * 2 + 1),
}


def shifted(family: Family) -> Callable[[Term, Term], Term]:
    """Return the family moved from [-1, 1] to [0, 1]."""
    return lambda x, degree: family(x * 2 - 1, degree)


hermite_h, hermite_he = _hermite(2), _hermite(1)
laguerre = Family(
    lambda x: 1 - x, lambda x, k, current, previous: ((k * 2 + (1 - x)) * current - k * previous) / (k + 1)
)
legendre = Family(lambda x: x, lambda x, k, current, previous: ((k * 2 + 1) * x * current - k * previous) / (k + 1))
