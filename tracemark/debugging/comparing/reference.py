"""What a subject is compared with.

A reference runs twice over. Its own run gives the accumulated error. In the other, each checked result is replaced by
the subject's, so that the next op is given the subject's operands and its local error shows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from tracemark.debugging.feeding import Arguments
from tracemark.debugging.probing.subject import Subject
from tracemark.debuginfo.locations import Origin
from tracemark.runtime.inputs import Array
from tracemark.support.differences import EXACT, Precision


class Run(Enum):
    LOCAL = auto()
    OWN = auto()


@dataclass(frozen=True, slots=True)
class Stored:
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
    """Makes a run go on from the subject's value. The flag says whether that differs by more than rounding."""
    covers: Sequence[Origin] = ()
    """The expressions since the last checked values."""
    weights: Sequence[str] = ()
    """The weights that those read."""
    stored: Sequence[Stored] = ()
    precision: Precision = EXACT
    is_random: bool = False
    is_stepped: bool = False
    """Whether its floats jump, as those of `floor` do."""
    is_a_tie: Callable[[Array], bool] = lambda found: False
    """Whether a different result is just as right."""
    noise: Callable[[Run, float], Array | None] = lambda run, epsilon: None
    """How far each element moves when the operands are off by a relative `epsilon`."""


class Reference(Protocol):
    arguments: Arguments
    """The inputs, in a form that the subject takes."""
    states: Mapping[str, Array]
    """For a subject that takes its state as inputs."""
    notes: list[str]

    def labels(self, subject: Subject) -> set[str]:
        """Pairs the two, and gives the subject's FX values that will be checked. Raises if they are unrelated."""

    def expectations(self, subject: Subject) -> Iterator[Expectation]:
        """One for each of those labels, and one for each output."""

    def source_outputs(self) -> Mapping[str, Array]:
        """After the expectations: the outputs of the module that the reference was exported from, if there is one."""


def output_label(name: str) -> str:
    """No FX node has a space in its name."""
    return f"output {name}"
