"""Splits an error into what its caller is told and what only the operator may see."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus

from tracemark.debuginfo.locations import SourceLocation
from tracemark.errors import ExecutionError, InputError, UsageError

_PLACE_IN_REASON = re.compile(r"(?:.*? at )?(?P<file>.+?):(?P<line>\d+)")


class Refused(Exception):
    """A request that the server turns down, with a message that is fit for its caller."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Failure:
    status: HTTPStatus
    message: str
    """What the caller is told, which has no source text, file name or path."""
    location: SourceLocation | None = None
    """The line of the model that failed, or that relies on what the inputs lack."""


def failure_of(error: Exception, reasons: Iterable[str]) -> Failure:
    """Describe an error. `reasons` are those of the model's conditions on its inputs, which name source files."""
    if isinstance(error, Refused):
        return Failure(error.status, str(error))
    if isinstance(error, InputError | UsageError):
        message = str(error)
        for reason in reasons:
            if (clause := f", as {reason}") in message:
                found = _PLACE_IN_REASON.match(reason)
                location = SourceLocation(found["file"], int(found["line"])) if found else None
                return Failure(HTTPStatus.BAD_REQUEST, message.partition(clause)[0], location)
        return Failure(HTTPStatus.BAD_REQUEST, message)
    if isinstance(error, ExecutionError):
        location = next(filter(None, (origin.source_location for origin in error.origins)), None)
        return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, "the model failed on these inputs", location)
    return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed")
