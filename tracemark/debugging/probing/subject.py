"""A program that can be watched op by op. The checks work from this, whatever computes the tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ExecutionError
from tracemark.formats.debug_table import DebugTable
from tracemark.signatures.signature import Signature
from tracemark.support.arrays import Array


class Role(StrEnum):
    INPUT = "input"
    STATE = "state"
    WEIGHT = "weight"
    RESULT = "result"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Tensor:
    """One object from the op that makes it to the last that reads it, so a watcher can keep weak notes on it."""

    name: str
    array: Array
    role: Role
    delivers: tuple[str, ...] = ()
    """The entry point's outputs that it is."""


@dataclass(frozen=True, slots=True)
class Execution:
    """One op, having run. The operands of control flow include all that its regions read from outside."""

    part: str
    operation: OperationRecord
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class OperationFailed(ExecutionError):
    """`execution` has no results."""

    def __init__(self, message: str, execution: Execution) -> None:
        super().__init__(message)
        self.execution = execution


class Subject(Protocol):
    """One entry point with its inputs chosen."""

    signature: Signature
    table: DebugTable
    inputs: Mapping[str, Array]
    """Every input of the signature, state included."""
    operations: Sequence[OperationRecord]
    """The ops that `executions` yields, which leaves out those inside control flow."""

    def executions(self) -> Iterator[Execution]:
        """A fresh run that keeps no tensor longer than it needs. It may raise `OperationFailed`."""

    def outputs(self) -> Mapping[str, Array]:
        """Every output of the signature, from a run as it would be deployed."""
