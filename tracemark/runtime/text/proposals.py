"""Proposes the next tokens of an answer, by finding where its end occurred before and taking what followed there."""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 16
_LEAST_MATCH, _MOST_DOUBT = 2, 6


class Proposer:
    """A source of proposals for one answer. The longer a match, the more it proposes, and each miss raises the bar.

    It reads no clock, so a generation makes the same calls every time.
    """

    def __init__(self, source: Sequence[int], most: int) -> None:
        self._source, self._most = source, most
        self._doubt = 0

    def propose(self, tokens: Sequence[int], room: int) -> list[int]:
        """Return at most `room` tokens that may follow these, from among them or the source's."""
        text = np.array([*self._source, *tokens])
        matched, ends = 0, np.arange(len(text) - 1)
        while matched < _LONGEST_MATCH:
            longer = ends[ends >= matched]
            if not len(longer := longer[text[longer - matched] == text[-1 - matched]]):
                break
            matched, ends = matched + 1, longer
        if matched < _LEAST_MATCH + self._doubt:
            return []
        # A match that ends close behind is a repetition, which goes on with its own period.
        return list(map(int, np.resize(text[ends[-1] + 1 :], min(matched - self._doubt, self._most, room))))

    def learn(self, accepted: int) -> None:
        """Note how many tokens of the last proposal the model chose itself."""
        self._doubt = max(self._doubt - accepted, 0) if accepted else min(self._doubt + 1, _MOST_DOUBT)
