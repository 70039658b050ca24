"""Bounds the work of reading a FlatBuffers buffer, for which the Python library has no verifier."""

import struct
from typing import Any

MALFORMED = (struct.error, ValueError, TypeError, IndexError, AttributeError, OverflowError)
"""The errors that the generated readers raise for a wrong offset, and their callers for an absent field."""

_MOST_READINGS = 4
_STRING_HEADER = 4


class MeteredBuffer(bytearray):
    """A buffer that refuses to be read many times over. Offsets can share a target, and so describe a vast tree.

    The library reads a string by slicing, and each table has one, so counting those bounds the whole walk.
    """

    _spent = 0

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            self._spent += _STRING_HEADER + place.stop - place.start
            if place.stop > len(self):
                raise ValueError("a string runs past its end")
            if self._spent > _MOST_READINGS * len(self):
                raise ValueError("it describes far more than it holds")
        return super().__getitem__(place)


def malformation(error: Exception) -> str:
    """Describe one of the `MALFORMED` errors. Only a ValueError has words for a user."""
    return str(error) if type(error) is ValueError else "it has a wrong offset, index or string"
