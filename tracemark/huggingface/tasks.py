"""What each kind of model provides."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Protocol

from tracemark.converter.checking.trials import Call
from tracemark.converter.huggingface.entries import Entry
from tracemark.huggingface.entry_points import Inputs, Sizes

_STEPS = (1, 1, 3, 1)
"""How many tokens a trial gives a decoder in each call after the first."""


class Task(Protocol):
    inputs: Inputs

    def entries(self) -> list[Entry]: ...

    def trial(self, sizes: Sizes) -> Iterator[Call]:
        """Calls to make in turn on a new session, with what the model gives when it is run with no cache."""


def spans(first: int) -> list[tuple[int, int]]:
    """The start and end of the tokens of each call to a decoder."""
    return list(pairwise(accumulate((0, first, *_STEPS))))
