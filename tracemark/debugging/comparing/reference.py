"""What a subject is compared with, and how large an error each precision allows.

A reference runs twice over. Its own run gives the accumulated error. In the other, each checked result is replaced by
the subject's, so that the next op is given the subject's operands and its local error shows.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from tracemark.debugging.feeding import Arguments
from tracemark.debugging.probing.subject import Execution, Subject
from tracemark.debuginfo.locations import Origin
from tracemark.errors import UsageError
from tracemark.support.arrays import Array
from tracemark.support.differences import EXACT, Precision, Tolerance, named_precision

# MERGED What a subject is compared with.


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


# MERGED How large an error may be, which follows from the narrowest precision that went into a result.

_QUANTIZED_KIND = re.compile(r"quantiz|integer|qlinear|nbits", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Limits:
    """The caller's choices. None leaves a limit to the precision."""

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


def _limit(chosen: float | None, default: float, precision: Precision, is_integral: bool) -> float:
    if is_integral and not precision.is_narrow:
        return 0.0
    return default if chosen is None else chosen


def precision_of(execution: Execution) -> Precision:
    """From the op's tensors, and from its record, since a 16-bit or quantised op may have only float32 around it."""
    op = execution.operation
    is_quantizing = bool(_QUANTIZED_KIND.search(op.kind))
    dtypes = {tensor.array.dtype.name for tensor in (*execution.operands, *execution.results)}
    found = [named_precision(name) for name in dtypes if "float" in name or is_quantizing]
    if not found:
        return EXACT
    noted = named_precision(str(op.metadata("precision") or ""))
    if "nbits" in op.kind.lower() and not noted.is_quantized:
        noted = named_precision("int4")
    return max(noted, *found, named_precision("int8") if is_quantizing else EXACT)
