"""Internal: every error and warning that Tracemark raises on purpose. Users import them from `tracemark`."""

import sys
import warnings
from typing import Any

NO_FLOAT64 = "TensorRT has no float64, and computes in float32 instead only if asked to narrow float64"


class TracemarkError(Exception):
    """The base class of every error that Tracemark raises on purpose."""


class UsageError(TracemarkError):
    """An argument is invalid, or a call was made at the wrong time."""


class ConversionError(TracemarkError):
    """A model cannot be converted so that it matches PyTorch."""

    refusals: tuple[Any, ...] = ()
    """A `tracemark.debugging.Refusal` for each operation that cannot be converted. Empty for any other cause."""


class ArtifactError(TracemarkError):
    """A file cannot be read or written, or is damaged."""


class InputError(TracemarkError):
    """The inputs of a call do not have the names, dtypes or shapes that the model was exported for."""


class ExecutionError(TracemarkError):
    """A model failed while it ran. The message gives the source location, where it is known."""

    origins: tuple[Any, ...] = ()
    """A `tracemark.debugging.Origin` for each torch call behind the op that failed. Empty if that is not known."""


class IRError(TracemarkError):
    """IR is malformed: a fault in a pass, a lowering or IR text."""


class TracemarkWarning(UserWarning):
    """A warning that a call succeeded, but that its result may not be what was meant."""


def warn(message: str) -> None:
    """Issue a `TracemarkWarning` that points at the user's call into Tracemark."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("tracemark", "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, TracemarkWarning, stacklevel=level)
