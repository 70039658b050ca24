"""The state between calls: its initial values, and the forms that it takes on the host and on a GPU."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tracemark.formats.artifact import CACHE_AXIS, Artifact
from tracemark.runtime.gpu.arrays import DeviceArray, resized
from tracemark.signatures.signature import Signature
from tracemark.support.arrays import Array, numpy_dtype

Dense: TypeAlias = Array | DeviceArray
"""An array on the host or on a GPU."""


class BufferKey:
    """Stands for a buffer on the host for as long as a cache may append to it. An array cannot be a key itself."""


class Cache:
    """The filled start of a buffer. Appending gives another, and leaves this one valid in case the call fails.

    A sliding window's buffer lacks the first `dropped` positions, which the shape still counts.
    """

    __slots__ = ("buffer", "dropped", "key", "shape", "window")

    def __init__(
        self, buffer: Dense, key: BufferKey | None, shape: tuple[int, ...], window: int = 0, dropped: int = 0
    ) -> None:
        self.buffer, self.key, self.shape = buffer, key, shape
        self.window, self.dropped = window, dropped

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def filled(self) -> Dense:
        """The part of the buffer that holds positions."""
        buffer, length = self.buffer, self.shape[CACHE_AXIS] - self.dropped
        return resized(buffer, CACHE_AXIS, length) if isinstance(buffer, DeviceArray) else buffer[:, :, :length]

    def without(self, count: int) -> "Cache":
        """Return the cache without its last positions, which the next call then writes over."""
        shape = (*self.shape[:CACHE_AXIS], self.shape[CACHE_AXIS] - count, *self.shape[CACHE_AXIS + 1 :])
        return Cache(self.buffer, self.key, shape, self.window, self.dropped)

    def holding(self, filled: Dense) -> "Tensor":
        """Return a state of these positions in place of `filled`. It has no spare room, so nothing writes to it."""
        if not self.window:
            return filled
        rows, heads, length, features = filled.shape
        return Cache(filled, None, (rows, heads, self.dropped + length, features), self.window, self.dropped)


Tensor: TypeAlias = Dense | Cache


def as_shared(tensor: Tensor) -> Tensor:
    """Return a state that another session can start from, without a copy on the host."""
    return tensor.holding(tensor.filled) if isinstance(tensor, Cache) else tensor


def as_dense(tensor: Tensor) -> Dense:
    """Return a tensor's values where they are, without the spare room of a cache, and with zeros for what it lacks."""
    if not isinstance(tensor, Cache):
        return tensor
    if not tensor.dropped:
        return tensor.filled
    whole = np.zeros(tensor.shape, tensor.dtype)
    whole[:, :, tensor.dropped :] = tensor.filled
    return whole


def as_array(tensor: Tensor) -> Array:
    """Return a tensor's values on the host."""
    return tensor if isinstance(tensor, np.ndarray) else np.asarray(as_dense(tensor))


_State = TypeVar("_State", bound=Tensor)


def initial_states(artifact: Artifact) -> dict[str, Array]:
    return {
        state.spec.name: np.frombuffer(bytes(state.initial()), numpy_dtype(state.spec.dtype)).reshape(
            [int(size) for size in state.spec.shape]
        )
        for state in artifact.states
    }


def with_empty_states_sized(
    signature: Signature, inputs: Mapping[str, Dense], states: Mapping[str, _State]
) -> dict[str, _State | Array]:
    """Return the states, with each empty one replaced by zeros of the sizes that it shares with the inputs.

    An axis that the entry point changes, such as a cache's length, keeps its size.
    """
    if all(0 not in state.shape for state in states.values()):
        return dict(states)
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    updated = {spec.updates: spec.shape for spec in signature.outputs}
    known = {size: given for name, one in inputs.items() for size, given in zip(shapes[name], one.shape, strict=False)}

    def zeros(name: str, state: Tensor) -> Array:
        axes = zip(shapes[name], updated.get(name, shapes[name]), state.shape, strict=True)
        shape = [_size(old, known if old == new else {}, now) for old, new, now in axes]
        return np.zeros(shape, state.dtype)

    return {name: zeros(name, state) if 0 in state.shape else state for name, state in states.items()}


def _size(declared: int | str, known: Mapping[int | str, int], present: int) -> int:
    return declared if isinstance(declared, int) else known.get(declared, present)
