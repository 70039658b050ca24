"""Internal: every error and warning that Tracemark raises on purpose. Users import them from `tracemark`."""

import sys
import warnings
from typing import Any

NO_FLOAT64 = "TensorRT has no float64, and computes in float32 instead only if asked to narrow float64"


class TracemarkError(Exception):
    """The base of all the errors below."""


class UsageError(TracemarkError):
    """An argument or a call makes no sense."""


class ConversionError(TracemarkError):
    """A program cannot be converted faithfully."""

    refusals: tuple[Any, ...] = ()
    """A `tracemark.debugging.Refusal` for each op at fault, when the fault lies with ops."""


class ArtifactError(TracemarkError):
    """A file cannot be read or written."""


class InputError(TracemarkError):
    """The arrays given to a model are not what it was exported for."""


class ExecutionError(TracemarkError):
    """A model failed while it ran."""


class IRError(TracemarkError):
    """IR is malformed: a fault in a pass, a lowering or IR text."""


class TracemarkWarning(UserWarning):
    """The conversion worked, but the result may not be what was meant."""


def warn(message: str) -> None:
    """Issue a `TracemarkWarning` that points at the user's call into Tracemark."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("tracemark", "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TracemarkWarning, stacklevel=level)
