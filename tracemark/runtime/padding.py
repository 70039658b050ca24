"""Runs a padded batch without its padding, as groups of rows that have about the same length.

This relies on what the compiler has proved of the entry point, which is in its signature's `rows`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tracemark.errors import ExecutionError, InputError
from tracemark.runtime.inputs import Interface
from tracemark.signatures.signature import ORDINARY_SIZE, Padding, Rows, TensorSpec
from tracemark.support.arrays import Array

Arrays: TypeAlias = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Group:
    rows: Array
    """The numbers of its rows in the batch."""
    inputs: Arrays


def run_without_padding(interface: Interface, inputs: Arrays, run: Callable[[Arrays], Arrays]) -> Arrays:
    """Return what `run` gives for the inputs, by calling it for each of their groups."""
    rows = interface.signature.rows
    if rows is None or not (groups := groups_of(interface, inputs)):
        return run(inputs)
    try:
        results = [run(group.inputs) for group in groups]
    except ExecutionError:
        return run(inputs)  # The error then has the caller's own shapes.
    order = np.argsort(np.concatenate([group.rows for group in groups]))
    axes = {spec.name: rows.axis(spec) for spec in interface.outputs}
    return {name: np.concatenate([one[name] for one in results], axis).take(order, axis) for name, axis in axes.items()}


def groups_of(interface: Interface, inputs: Mapping[str, Array]) -> list[Group]:
    """Split a batch into groups that are each cut to their longest row. There are none if it is best run as it is."""
    rows = interface.signature.rows
    if rows is None or (padding := rows.padding) is None:
        return []
    mask = inputs[padding.mask]
    if not mask.size or not (mask[:, -1] == padding.marker).any():
        return []
    given = [(spec, inputs[spec.name]) for spec in interface.inputs]
    for counted, size in zip((rows, padding), mask.shape, strict=True):
        if any((axis := counted.axis(spec)) is not None and array.shape[axis] != size for spec, array in given):
            return []
    lengths = _needed_lengths(rows, padding, mask, given)
    groups = [
        Group(
            chosen,
            {spec.name: _cut(array, rows.axis(spec), chosen, padding.axis(spec), length) for spec, array in given},
        )
        for chosen, length in _alike(lengths, padding.call_cost)
    ]
    if len(groups) == 1 and lengths.max() == mask.shape[1]:
        return []
    try:
        for group in groups:
            interface.checker.check((), group.inputs)
    except InputError:
        return []  # The model was exported for larger sizes only, or for multiples of some number.
    return groups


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
            is_ordinary = (np.abs(table, dtype=np.float32) <= ORDINARY_SIZE).reshape(len(table), -1).all(1)
            lengths = np.where(is_ordinary, lengths, whole)
    return lengths


def _alike(lengths: Array, call_cost: int) -> Iterator[tuple[Array, int]]:
    """Yield groups of rows with their lengths. Shorter rows join a group until its padding costs as much as a call."""
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = int(lengths[waiting[0]])
        count = np.searchsorted(np.cumsum(longest - lengths[waiting]), call_cost, side="right")
        yield waiting[:count], longest
        waiting = waiting[count:]


def _cut(array: Array, row_axis: int | None, rows: Array, axis: int | None, length: int) -> Array:
    shorter = array if axis is None else array[(slice(None),) * axis + (slice(length),)]
    return np.asarray(shorter, order="C") if row_axis is None else shorter.take(rows, row_axis)
