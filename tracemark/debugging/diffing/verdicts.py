"""Holds what the gate of `diff` is asked to check and what it finds, and gives that as text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tracemark.debugging.text import place_text, source_labels
from tracemark.debuginfo.locations import SourceLocation, innermost_location
from tracemark.errors import UsageError

DEFAULT_LIMITS = {"signature": 0.0, "outputs": 1e-3, "size": 0.05, "time": 0.1}
"""The checks in the order in which they run, each with the relative change that it allows."""
RUNNING_CHECKS = ("outputs", "time")

FailOn: TypeAlias = Iterable[str] | Mapping[str, float | None]


@dataclass(frozen=True, slots=True)
class Culprit:
    """A place in the new source that is responsible for a failed check."""

    call_stack: tuple[SourceLocation, ...]
    """It is empty for a change that has no line, such as an entry point that is gone."""
    text: str
    """The text of the line, which is empty unless the source that was converted is at hand."""
    detail: str

    @property
    def place(self) -> str:
        at = innermost_location(self.call_stack)
        return place_text(at.file_name, at.line) if at else ""


@dataclass(frozen=True, slots=True)
class GateCheck:
    """The outcome of one of the gate's checks."""

    name: str
    """`"signature"`, `"outputs"`, `"size"` or `"time"`."""
    passed: bool
    summary: str
    change: float | None = None
    """The relative change that was measured, if there is one and it is finite."""
    culprits: tuple[Culprit, ...] = ()
    """For a check that failed, the places that are responsible, with the one that matters most first."""


def chosen_limits(fail_on: FailOn | None, has_inputs: bool) -> dict[str, float]:
    """Return the limit of each check to make. With inputs and no choice, that is all of them."""
    names = (DEFAULT_LIMITS if has_inputs else ()) if fail_on is None else fail_on
    if not isinstance(names, Iterable):
        raise UsageError(f"fail_on takes names of checks, or a dict of their limits, not {type(names).__name__}")
    chosen = fail_on if isinstance(fail_on, Mapping) else dict.fromkeys([names] if isinstance(names, str) else names)
    for name, limit in chosen.items():
        if name not in DEFAULT_LIMITS:
            raise UsageError(f"there is no check named {name!r}; choose from: {', '.join(DEFAULT_LIMITS)}")
        if limit is not None and name == "signature":
            raise UsageError("the check of the signature takes no limit")
        if limit is not None and not (isinstance(limit, int | float) and 0 <= limit < math.inf):
            raise UsageError(f"the limit for {name} must be a finite number from 0 up, not {limit!r}")
    given = {name: limit for name, limit in chosen.items() if limit is not None}
    return {name: given.get(name, default) for name, default in DEFAULT_LIMITS.items() if name in chosen}


def describe_checks(checks: Sequence[GateCheck]) -> Iterator[str]:
    width = max(len(check.name) for check in checks)
    for check in checks:
        yield f"{'passed' if check.passed else 'FAILED'}  {check.name:{width}}  {check.summary}"
        for culprit, label in zip(check.culprits, source_labels(check.culprits, 0), strict=True):
            yield from (f"  {label}", f"    {culprit.detail}") if culprit.place else [f"  {culprit.detail}"]
