"""Defines a *reference*, the trusted model that a subject is compared with, and the error that is allowed.

A reference runs twice over. Its `OWN` run gives the accumulated error. In its `LOCAL` run, each checked result is
replaced by the subject's, so that the next op is given the subject's operands and its local error shows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from tracemark.debugging.feeding import Arguments
from tracemark.debugging.probing.subject import Subject
from tracemark.debuginfo.labels import windows_of
from tracemark.debuginfo.locations import Origin
from tracemark.errors import UsageError
from tracemark.support.arrays import Array
from tracemark.support.differences import EXACT, Precision, Tolerance


class Run(Enum):
    LOCAL = auto()
    OWN = auto()


@dataclass(frozen=True, slots=True)
class StoredValue:
    """A value that an artifact would store rather than compute: a weight, or the result of a folded expression."""

    name: str
    array: Array
    origin: Origin | None = None


@dataclass(frozen=True, slots=True)
class Expectation:
    """The reference's value for one of the subject's labels. It is valid until the next one is asked for."""

    label: str
    origin: Origin
    arrays: Mapping[Run, Array]
    adopt: Callable[[Run, Array, bool], None]
    """Make a run go on from the subject's value. The flag says whether that differs by more than rounding."""
    covers: Sequence[Origin] = ()
    """The expressions that went into the value since the last checked ones."""
    weights: Sequence[str] = ()
    """The weights that those read."""
    stored: Sequence[StoredValue] = ()
    precision: Precision = EXACT
    is_random: bool = False
    is_stepped: bool = False
    """Whether the op's float results jump, as those of `floor` do."""
    is_a_tie: Callable[[Array], bool] = lambda found: False
    """Whether a different result is just as right."""
    noise: Callable[[Run, float], Array | None] = lambda run, epsilon: None
    """How far each element moves when the operands are off by a relative `epsilon`."""

    def within(self, shape: tuple[int, ...]) -> "Expectation":
        """Narrow this to the windows that its label names, for a tensor of that shape."""
        whole = self.arrays[Run.LOCAL].shape
        windows = {axis: start for axis, start in windows_of(self.label) if axis < len(shape) == len(whole)}
        if shape == whole or not windows or any(one.shape != whole for one in self.arrays.values()):
            return self
        starts = (windows.get(axis, 0) % max(size, 1) for axis, size in enumerate(whole))
        index = tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))

        def adopt(run: Run, part: Array, differs: bool) -> None:
            filled = self.arrays[run].copy()
            filled[index] = part
            self.adopt(run, filled, differs)

        def noise(run: Run, epsilon: float) -> Array | None:
            return None if (found := self.noise(run, epsilon)) is None else found[index]

        arrays = {run: array[index] for run, array in self.arrays.items()}
        return replace(self, arrays=arrays, adopt=adopt, noise=noise, is_a_tie=lambda found: False)


class Reference(Protocol):
    arguments: Arguments
    """The inputs, in a form that the subject takes."""
    states: Mapping[str, Array]
    """The model's state, for a subject that takes its state as inputs."""
    notes: list[str]

    def pair_with(self, subject: Subject) -> set[str]:
        """Pair up with the subject, and return its labels that will be checked. Raise if the two are unrelated."""

    def expectations(self) -> Iterator[Expectation]:
        """Run, and yield an expectation for each of those labels and for each output."""

    def source_outputs(self) -> Mapping[str, Array]:
        """Return the outputs of the module behind the reference, if any. Call this after `expectations`."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The tolerances that the caller chose. One that is None follows from the narrowest precision behind a result."""

    local: float | None
    accumulated: float | None
    atol: float

    def __post_init__(self) -> None:
        for given in (self.local, self.accumulated, self.atol):
            if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
                raise UsageError(f"a tolerance is a finite number from 0 up, not {given!r}")

    def of_op(self, precision: Precision, is_integral: bool) -> Tolerance:
        limit = _limit(self.local, precision.local, precision, is_integral)
        return Tolerance(limit, self.atol, precision.is_quantized, precision.is_narrow)

    def of_run(self, precision: Precision, is_integral: bool) -> Tolerance:
        limit = _limit(self.accumulated, max(precision.accumulated, self.local or 0), precision, is_integral)
        return Tolerance(limit, self.atol, precision.is_narrow, precision.is_narrow)


def output_label(name: str) -> str:
    """Return the label of an output, which cannot clash, as no FX node has a space in its name."""
    return f"output {name}"


def _limit(chosen: float | None, default: float, precision: Precision, is_integral: bool) -> float:
    if is_integral and not precision.is_narrow:
        return 0.0
    return default if chosen is None else chosen
