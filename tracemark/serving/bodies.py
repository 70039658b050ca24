"""Reads the JSON of a request, and says what is wrong with it."""

import json
from contextlib import suppress
from typing import TypeVar

import msgspec

from tracemark.serving.failures import Refused

_Shape = TypeVar("_Shape")


def parsed(text: bytes, shape: type[_Shape]) -> _Shape:
    """Return JSON as an instance of `shape`. It may start with a byte order mark, and hold `NaN` and `Infinity`."""
    try:
        # msgspec is much faster. Python takes the rest, and words its errors better.
        with suppress(ValueError, msgspec.DecodeError):
            return msgspec.json.decode(text, type=shape)
        return converted(_loaded(text), shape)
    except (ValueError, RecursionError) as error:
        raise _malformed(error) from None


def converted(value: object, shape: type[_Shape]) -> _Shape:
    """Return parsed JSON as an instance of `shape`."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise _malformed(error) from None


def _loaded(text: bytes) -> object:
    if not text:
        raise ValueError("it is empty, but JSON is expected")
    try:
        value = json.loads(text.decode("utf-8-sig"))
        msgspec.json.encode(value)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not JSON in UTF-8, at byte {error.start:,}") from None
    except UnicodeEncodeError:
        # JavaScript makes one when it cuts a text inside an emoji.
        raise ValueError("a string has half of a surrogate pair, which is not a character") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    return value


def _malformed(cause: Exception) -> Refused:
    return Refused(f"the request is malformed: {cause!s:.300}")
