"""Decides how the next attempt to trace a module differs, when this one meets something that it cannot keep.

A *site* is a branch, a loop or a call in a rewritten function. One that is *given up* is followed only as it ran on the
example.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import sympy

from tracemark.converter.fx.torch_private import HigherOrderOperator, is_transforming

CAUGHT = "one of its sides raises an error that the model catches"
_DIFFERENTIATED = "a derivative is taken through it"


class Retrace(BaseException):
    """Ends a trace because its plan has changed. It is no `Exception`, so that the model cannot catch it."""


@dataclass(slots=True)
class Plan:
    """What earlier attempts to trace a module have learnt."""

    rewrite: Callable[[FrameType, bool], bool]
    """A function that has a frame's code keep its control flow from now on, and tells whether that is news."""
    is_caught: Callable[[str], bool]
    """A function that tells whether the model would go on after an error of the class of this name, if raised now."""
    one_sided: dict[object, str] = field(default_factory=dict)
    """The branches and loops that cannot be kept whole, with the reasons."""
    need_cond: set[object] = field(default_factory=set)
    """The tests of sizes that do more than choose between numbers."""
    kept_tests: set[sympy.Basic] = field(default_factory=set)
    """The comparisons of sizes whose answer a graph works out for itself."""
    uses_autograd: bool = False
    """Whether the module differentiates something, or uses a transform such as `vmap`."""
    calls_grad: bool = False
    """Whether it calls `torch.autograd.grad`, which may reach back to any operator before it."""


class Attempt:
    """What one attempt has found out about its sites, and the ways in which it can end early."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.unbound: dict[str, tuple[object, str]] = {}
        """For each variable that a branch or a loop has left without a value: its site, and the reason."""
        self.reason = ""
        """Why the site that is running was given up, if it was."""
        self.is_abandoned = False
        self._suspects: dict[object, str] = {}
        self._cutting_gradients: list[object] = []

    def retrace(self) -> NoReturn:
        # torch's argument parser drops some exceptions, so the attempt also remembers this.
        self.is_abandoned = True
        raise Retrace

    def give_up(self, site: object, reason: str) -> NoReturn:
        """Start again, and then follow only the example through a branch or a loop."""
        if isinstance(site, HigherOrderOperator):
            raise NotImplementedError(f"it calls {site.name()}, and {reason}. Choose with torch.where instead")
        if site in self.plan.one_sided:
            raise NotImplementedError(f"it cannot be followed even as it ran on the example: {reason}")
        self.plan.one_sided[site] = reason
        self.plan.kept_tests.clear()
        self.retrace()

    def suspect(self, site: object, reason: str) -> None:
        """Note that a site leaves something less known than it is in eager, which may make later code fail."""
        if not isinstance(site, HigherOrderOperator):
            self._suspects.pop(site, None)
            self._suspects[site] = reason

    def cut_gradients(self, site: object, values: Iterable[Any]) -> None:
        """Note that autograd cannot follow some values into or out of a site's regions."""
        if not self.plan.uses_autograd:
            return
        if is_transforming():
            self.give_up(site, _DIFFERENTIATED)
        if any(getattr(one, "requires_grad", False) for one in values):
            self._cutting_gradients.append(site)

    def differentiate(self) -> None:
        """Note that the model takes a gradient, which may go through any site so far."""
        for site in self._cutting_gradients:
            self.give_up(site, _DIFFERENTIATED)

    def blame_unbound(self, error: Exception) -> None:
        """Give up the site whose variable an error is about, if any."""
        if isinstance(error, NameError) and (name := str(error).partition("'")[2].partition("'")[0]) in self.unbound:
            self.give_up(*self.unbound[name])

    def blame(self, error: Exception) -> None:
        """Give up the site that is likeliest to have caused an error, if any may have."""
        if self.is_abandoned:
            raise Retrace
        self.blame_unbound(error)
        for site, reason in reversed(self._suspects.items()):
            if site not in self.plan.one_sided:
                self.give_up(site, reason)

    def explaining(self, site: object) -> AbstractContextManager[None]:
        """Give the reason for which a site was given up to whatever is assumed inside the block."""
        return self.because(self.plan.one_sided.get(site, ""))

    @contextmanager
    def because(self, reason: str) -> Iterator[None]:
        self.reason = reason
        try:
            yield
        finally:
            self.reason = ""
