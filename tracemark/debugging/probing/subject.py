"""Defines a *subject*: the model under examination, as one entry point with its inputs, that can run op by op."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ExecutionError
from tracemark.formats.debug_table import DebugTable
from tracemark.signatures.signature import Signature
from tracemark.support.arrays import Array
from tracemark.support.differences import EXACT, Precision, named_precision

_QUANTIZED_KIND = re.compile(r"quantiz|integer|qlinear|nbits", re.IGNORECASE)


class Role(StrEnum):
    INPUT = "input"
    STATE = "state"
    WEIGHT = "weight"
    RESULT = "result"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Tensor:
    """One object from the op that makes a value to the last that reads it, so a watcher can keep weak notes on it."""

    name: str
    array: Array
    role: Role
    delivers: tuple[str, ...] = ()
    """The names under which the entry point returns this tensor."""


@dataclass(frozen=True, slots=True)
class Execution:
    """One op that has run. The operands of control flow include all that its regions read from outside."""

    part: str
    operation: OperationRecord
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]

    @property
    def precision(self) -> Precision:
        """The op's narrowest precision."""
        return precision_of(self.operation, {one.array.dtype.name for one in (*self.operands, *self.results)})


class OperationFailed(ExecutionError):
    """The failure of one op, whose `execution` has operands but no results."""

    def __init__(self, message: str, execution: Execution) -> None:
        super().__init__(message)
        self.execution = execution


class Subject(Protocol):
    """What the checks need of a model, whatever computes its tensors."""

    signature: Signature
    table: DebugTable
    inputs: Mapping[str, Array]
    """Every input of the signature, state included."""
    operations: Sequence[OperationRecord]
    """The ops that `executions` yields, which leaves out those inside control flow."""

    def executions(self) -> Iterator[Execution]:
        """Run from the start, keeping no tensor longer than it is needed. A failing op raises `OperationFailed`."""

    def outputs(self) -> Mapping[str, Array]:
        """Run the model as it would be deployed, and return every output of the signature."""


def precision_of(op: OperationRecord, dtypes: Iterable[str]) -> Precision:
    """Return the narrowest precision of an op and its tensors' dtypes. A narrow op may have only float32 tensors."""
    is_quantizing = bool(_QUANTIZED_KIND.search(op.kind))
    found = [named_precision(name) for name in dtypes if "float" in name or is_quantizing]
    if not found:
        return EXACT
    noted = named_precision(str(op.metadata("precision") or ""))
    if "nbits" in op.kind.lower() and not noted.is_quantized:
        noted = named_precision("int4")
    return max(noted, *found, named_precision("int8") if is_quantizing else EXACT)
