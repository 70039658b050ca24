"""Runs a batch as groups of rows: without their padding, and few enough to stay in the processor's caches.

This relies on what the compiler has proved of the entry point, which is in its signature's `rows`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tracemark.errors import ExecutionError, InputError
from tracemark.signatures.signature import ORDINARY_SIZE, Padding, Rows, Signature, TensorSpec
from tracemark.signatures.size_checker import SizeChecker
from tracemark.support.arrays import Array

Arrays: TypeAlias = dict[str, Any]

_LEAST_WORK = 48
"""A batch is split for the caches' sake only into groups that take this many times as long as an empty call."""


@dataclass(frozen=True, slots=True)
class Group:
    rows: Array
    """The numbers of its rows in the batch."""
    inputs: Arrays


class Grouping:
    """Decides how the calls of one entry point are split. The same inputs and threads always give the same groups."""

    def __init__(self, signature: Signature, rows: Rows, threads: int) -> None:
        self._signature, self._rows, self._sizes = signature, rows, SizeChecker(signature)
        self._measured = rows.measured_input(signature)
        # More threads make the work quicker, but not the call.
        self._call_cost = max(1, rows.call_cost * threads // 2)
        self._least_size = _LEAST_WORK * self._call_cost

    def may_split(self, inputs: Mapping[str, Array]) -> bool:
        """Return False, quickly, for a batch that is small and has no padding."""
        array, padding = inputs[self._measured.name], self._rows.padding
        is_padded = padding is not None and array.size > 0 and (array[:, -1] == padding.marker).any()
        return bool(is_padded or array.size >= 2 * self._least_size)

    def run(self, inputs: Arrays, run: Callable[[Arrays], Arrays]) -> Arrays:
        """Return what `run` gives for the inputs, by calling it for each of their groups."""
        if not (groups := self.groups(inputs)):
            return run(inputs)
        try:
            return self._joined(groups, run)
        except ExecutionError:
            return run(inputs)  # The error then has the caller's own shapes.

    def _joined(self, groups: list[Group], run: Callable[[Arrays], Arrays]) -> Arrays:
        count, outputs = sum(len(group.rows) for group in groups), {}
        for group in groups:
            for spec, part in zip(self._signature.outputs, run(group.inputs).values(), strict=True):
                axis = self._rows.axis(spec) or 0
                if spec.name not in outputs:
                    outputs[spec.name] = np.empty((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype)
                outputs[spec.name][(slice(None),) * axis + (group.rows,)] = part
        return outputs

    def groups(self, inputs: Mapping[str, Array]) -> list[Group]:
        """Split a batch into groups that are each cut to their longest row. There are none if it is best left whole."""
        rows, padding = self._rows, self._rows.padding
        given = [(spec, inputs[spec.name]) for spec in self._signature.inputs]
        if not self.may_split(inputs) or not all(_agree(one, given) for one in (rows, padding) if one):
            return []
        measured = inputs[self._measured.name]
        count = measured.shape[rows.axis(self._measured) or 0]
        whole = measured.size // count
        lengths = _needed_lengths(rows, padding, measured, given) if padding else np.full(count, whole)
        plan = list(self._alike(lengths))
        if len(plan) == 1 and lengths.max() == whole:
            return []
        groups = [
            Group(chosen, {spec.name: self._cut(spec, one, chosen, n) for spec, one in given}) for chosen, n in plan
        ]
        return groups if all(map(self._is_accepted, groups)) else []

    def _alike(self, lengths: Array) -> Iterator[tuple[Array, int]]:
        """Yield rows and their length. Shorter rows join a group until its padding costs as much as a call."""
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            longest = int(lengths[waiting[0]])
            count = int(np.searchsorted(np.cumsum(longest - lengths[waiting]), self._call_cost, side="right"))
            pieces = min(count, max(1, count * longest // self._least_size))
            yield from ((piece, int(lengths[piece[0]])) for piece in np.array_split(waiting[:count], pieces))
            waiting = waiting[count:]

    def _cut(self, spec: TensorSpec, array: Array, chosen: Array, length: int) -> Array:
        if self._rows.padding and (axis := self._rows.padding.axis(spec)) is not None:
            array = array[(slice(None),) * axis + (slice(length),)]
        row_axis = self._rows.axis(spec)
        return np.asarray(array, order="C") if row_axis is None else array.take(chosen, row_axis)

    def _is_accepted(self, group: Group) -> bool:
        """Return whether the model takes the group's sizes. It may have been exported for larger ones only."""
        values = {name: int(group.inputs[name]) for name in self._sizes.sizes_by_value}
        try:
            self._sizes.check({name: array.shape for name, array in group.inputs.items()}, values)
        except InputError:
            return False
        return True


def _agree(counted: Rows | Padding, given: list[tuple[TensorSpec, Array]]) -> bool:
    """Return whether the sizes that the proof took to be equal are so."""
    return len({array.shape[axis] for spec, array in given if (axis := counted.axis(spec)) is not None}) == 1


def _needed_lengths(rows: Rows, padding: Padding, mask: Array, given: list[tuple[TensorSpec, Array]]) -> Array:
    """Return how much of each row must run. That is all of a row to which the proof does not apply."""
    lengths, whole = padding.lengths(mask), mask.shape[1]
    lengths[lengths == 0] = whole
    for spec, array in given:
        if (axis := padding.axis(spec)) is None or not array.size or array.dtype == bool:
            continue
        row_axis = rows.axis(spec)
        table = np.moveaxis(array, axis, 0)[None] if row_axis is None else np.moveaxis(array, (row_axis, axis), (0, 1))
        if array.dtype.kind in "iu":
            # The extreme ids run wherever they are, so that one which is out of range fails as it does in eager.
            for row, position, *_ in (np.unravel_index(one, table.shape) for one in (table.argmin(), table.argmax())):
                lengths[row] = max(lengths[row], position + 1)
        else:
            is_ordinary = (np.abs(table).reshape(len(table), -1).max(1).astype(np.float64)) <= ORDINARY_SIZE
            lengths = np.where(is_ordinary, lengths, whole)
    return lengths
