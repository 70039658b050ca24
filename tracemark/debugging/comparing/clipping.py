"""Tells the clipping of a quantised result that matters from clipping that later ops make up for.

A result that is wrong only where it saturated gets no verdict at first. The reference goes on from its own values in
those places, so the ops that read the result match only if they drop the difference, as a ReLU does with negatives.
If one of them does not match, the op that clipped is blamed.
"""

from dataclasses import dataclass

import numpy as np

from tracemark.debugging.comparing.comparison import OpCheck
from tracemark.runtime.inputs import Array
from tracemark.support.differences import Precision


@dataclass(frozen=True, slots=True)
class Suspect:
    """An op whose result was clipped."""

    position: int
    """Of its check, among all."""
    blamed: OpCheck
    """What takes that check's place if the clipping turns out to matter."""
    precision: Precision


def saturated(expected: Array, found: Array) -> Array:
    """The expected values, clipped to the range of the found ones."""
    return np.clip(expected, found.min(), found.max()).astype(expected.dtype)


def unclipped(found: Array, expected: Array) -> Array:
    """The found values, with the expected ones wherever those lie beyond their range."""
    is_beyond = (expected < found.min()) | (expected > found.max())
    return np.where(is_beyond, expected.astype(found.dtype), found)
