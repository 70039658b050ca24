"""Where an op is listed when it can be listed only once."""

from tracemark.debugging.costs import main_origins
from tracemark.formats.locations import Origin
from tracemark.formats.records import OperationRecord


def principal_origin(op: OperationRecord) -> Origin | None:
    """The first of those that a profile charges for it."""
    return next(iter(op.origins if len(op.origins) < 2 else main_origins(op)), None)
