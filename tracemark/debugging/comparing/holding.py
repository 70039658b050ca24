"""Picks out of a run the tensors that can be checked, each with all that went into it since the last such tensors."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from tracemark.debugging.attribution import fx_values
from tracemark.debugging.comparing.reference import output_label
from tracemark.debugging.comparing.tolerances import precision_of
from tracemark.debugging.probing.subject import Execution, Role, Tensor
from tracemark.debuginfo.records import OperationRecord
from tracemark.support.differences import EXACT, Precision


@dataclass(frozen=True, slots=True)
class Cone:
    operations: tuple[OperationRecord, ...] = ()
    leaves: tuple[Tensor, ...] = ()
    """The weights and inputs that they read."""
    precision: Precision = EXACT
    follows: frozenset[str] = frozenset()
    """The labels of the checked tensors that they read."""


@dataclass(frozen=True, slots=True)
class Held:
    label: str
    part: str
    operation: OperationRecord
    tensor: Tensor
    cone: Cone


def held_tensors(executions: Iterable[Execution], labels: Set[str]) -> Iterator[Held]:
    """The first tensor to hold each of the labels, and each output."""
    cones: WeakKeyDictionary[Tensor, Cone] = WeakKeyDictionary()
    unseen = set(labels)
    for execution in executions:
        op = execution.operation
        cone = Cone() if op.kind in ("Shape", "Size") else _joined(execution, cones)
        for tensor, names in zip(execution.results, fx_values(op), strict=False):
            checked = [name for name in dict.fromkeys(names) if name in unseen]
            unseen.difference_update(checked)
            cones[tensor] = Cone(follows=frozenset(checked)) if checked else cone
            # Each label after the first is another name for a tensor that has been checked.
            own = replace(cone, follows=cone.follows.union(checked))
            for label in (*checked, *map(output_label, tensor.delivers)):
                yield Held(label, execution.part, op, tensor, own)


def _joined(execution: Execution, cones: WeakKeyDictionary[Tensor, Cone]) -> Cone:
    own = tuple(tensor for tensor in execution.operands if tensor.role is not Role.RESULT)
    parts = [cones[tensor] for tensor in execution.operands if tensor in cones]
    parts.append(Cone((execution.operation,), own, precision_of(execution)))
    return Cone(
        tuple({id(op): op for part in parts for op in part.operations}.values()),
        tuple(dict.fromkeys(leaf for part in parts for leaf in part.leaves)),
        max(part.precision for part in parts),
        frozenset().union(*(part.follows for part in parts)),
    )
