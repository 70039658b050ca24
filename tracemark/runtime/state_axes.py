"""Finds the lengths and the rows of a session's state, and cuts or reorders it along them.

A *cache* is a state that each call makes longer. Nothing writes to the positions that it already has, so sessions can
share them. Only one session appends to a buffer, and any other holds a view that leaves out its spare room.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tracemark.errors import UsageError
from tracemark.runtime.gpu.arrays import DeviceArray, resized
from tracemark.runtime.states import Cache, Tensor, as_array, as_dense, as_shared
from tracemark.signatures.signature import Signature


def length_axes(signatures: Iterable[Signature], states: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the axis along which each cache grows. Refuse a model whose calls change any state in another way."""
    axes = {}
    for signature in signatures:
        read = {spec.name: spec.shape for spec in signature.inputs if spec.name in states}
        for spec in signature.outputs:
            if spec.updates not in read:
                continue
            pairs = enumerate(zip(read[spec.updates], spec.shape, strict=False))
            match [(axis, str(old) in str(new).split(" + ")) for axis, (old, new) in pairs if old != new]:
                case [(axis, True)]:
                    axes[spec.updates] = axis
                case _:
                    raise UsageError(
                        f"the state {spec.updates!r} is not a cache that grows by appending, so it has no length to "
                        "go back to; keep a `fork` of the session instead"
                    )
    if not axes:
        raise UsageError("this model keeps no cache between calls")
    return axes


def row_axes(signatures: Iterable[Signature], states: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the axis of each state that has a row for each row of a call's first input."""
    axes = {}
    for signature in signatures:
        rows = next((spec.shape[0] for spec in signature.inputs if spec.name not in states and spec.shape), None)
        for spec in signature.inputs if isinstance(rows, str) else ():
            if spec.name in states and rows in spec.shape:
                axes[spec.name] = spec.shape.index(rows)
    if not axes:
        raise UsageError("this model keeps no state that has a dynamic batch axis")
    return axes


def least_length(states: Iterable[Tensor]) -> int:
    """Return the least length, apart from 0, at which every sliding window still has all that a new token sees."""
    return max((one.dropped + one.window - 1 for one in states if isinstance(one, Cache) and one.dropped), default=0)


def cut(cache: Tensor, axis: int, length: int) -> Tensor:
    if isinstance(cache, Cache) and cache.window:
        return as_shared(cache.without(cache.shape[axis] - length)) if length else as_array(cache.filled)[:, :, :0]
    dense = as_dense(cache)
    if isinstance(dense, DeviceArray):
        return resized(dense, axis, length)
    return dense[(slice(None),) * axis + (slice(length),)]


def with_rows(state: Tensor, axis: int, rows: Sequence[int]) -> Tensor:
    if isinstance(state, Cache):
        return state.holding(np.take(as_array(state.filled), rows, axis))
    return np.take(as_array(state), rows, axis)
