"""How large an error may be, which follows from the narrowest precision that went into a result."""

import math
import re
from dataclasses import dataclass

from tracemark.debugging.probing.subject import Execution
from tracemark.errors import UsageError
from tracemark.support.differences import EXACT, Precision, Tolerance, named_precision

_QUANTIZED_KIND = re.compile(r"quantiz|integer|qlinear|nbits", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Limits:
    """The caller's choices. None leaves a limit to the precision."""

    local: float | None
    accumulated: float | None
    atol: float

    def __post_init__(self) -> None:
        for given in (self.local, self.accumulated, self.atol):
            if given is not None and not (isinstance(given, int | float) and 0 <= given < math.inf):
                raise UsageError(f"a tolerance is a finite number from 0 up, not {given!r}")

    def of_op(self, precision: Precision, is_integral: bool) -> Tolerance:
        limit = _limit(self.local, precision.local, precision, is_integral)
        return Tolerance(limit, self.atol, precision.is_quantized, precision.is_narrow)

    def of_run(self, precision: Precision, is_integral: bool) -> Tolerance:
        limit = _limit(self.accumulated, max(precision.accumulated, self.local or 0), precision, is_integral)
        return Tolerance(limit, self.atol, precision.is_narrow, precision.is_narrow)


def _limit(chosen: float | None, default: float, precision: Precision, is_integral: bool) -> float:
    if is_integral and not precision.is_narrow:
        return 0.0
    return default if chosen is None else chosen


def precision_of(execution: Execution) -> Precision:
    """From the op's tensors, and from its record, since a 16-bit or quantised op may have only float32 around it."""
    op = execution.operation
    is_quantizing = bool(_QUANTIZED_KIND.search(op.kind))
    dtypes = {tensor.array.dtype.name for tensor in (*execution.operands, *execution.results)}
    found = [named_precision(name) for name in dtypes if "float" in name or is_quantizing]
    if not found:
        return EXACT
    noted = named_precision(str(op.metadata("precision") or ""))
    if "nbits" in op.kind.lower() and not noted.is_quantized:
        noted = named_precision("int4")
    return max(noted, *found, named_precision("int8") if is_quantizing else EXACT)
