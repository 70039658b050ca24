"""Run-time checks of the data that eager PyTorch would raise an error for."""

import torch

from tracemark.converter.importer.lowering import LoweringBuilder
from tracemark.converter.lowerings.reductions import all_
from tracemark.ir import Dim, Value
from tracemark.ir.builder import Operand


def checked_indices(b: LoweringBuilder, indices: Value, size: Dim, *, from_end: bool = False) -> Value:
    """Return the user's indices as int64, checked for a gather or a scatter on an axis of this size.

    The IR's gathers and scatters count a negative index from the end, which eager does only where `from_end` is set.
    """
    return b.build("check_indices", b.cast(indices, torch.int64), size=size, from_end=from_end).result


def require_all(b: LoweringBuilder, condition: Value, message: str) -> None:
    b.require(all_(b, condition), message=message)


def require_between(b: LoweringBuilder, x: Value, low: Operand, high: Operand, message: str) -> None:
    """Have a run fail unless `low <= x <= high` for every element, which NaN does not satisfy."""
    require_all(b, b.logical_and(b.less_equal(low, x), b.less_equal(x, high)), message)
