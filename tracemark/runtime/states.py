"""The state between calls: its initial values, and the forms that it takes on the host and on a GPU."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnxruntime as ort

from tracemark.formats.artifact import CACHE_AXIS, Artifact
from tracemark.runtime.gpu.arrays import DeviceArray, resized
from tracemark.signatures.signature import Signature
from tracemark.support.arrays import Array, numpy_dtype

Dense: TypeAlias = Array | DeviceArray
"""An array on the host or on a GPU."""


class Cache:
    """The filled start of a buffer. Appending gives another, and leaves this one valid in case the call fails."""

    __slots__ = ("buffer", "shape", "value")

    def __init__(self, buffer: Dense, value: ort.OrtValue | None, shape: tuple[int, ...]) -> None:
        self.buffer, self.shape = buffer, shape
        self.value = value
        """ONNX Runtime's view of a buffer on the host, which is too slow to make for each call."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    def without(self, count: int) -> "Cache":
        """Return the cache without its last positions, which the next call then writes over."""
        shape = (*self.shape[:CACHE_AXIS], self.shape[CACHE_AXIS] - count, *self.shape[CACHE_AXIS + 1 :])
        return Cache(self.buffer, self.value, shape)


Tensor: TypeAlias = Dense | Cache


def as_dense(tensor: Tensor) -> Dense:
    """Return a tensor's values where they are, without the spare room of a cache."""
    if not isinstance(tensor, Cache):
        return tensor
    buffer, length = tensor.buffer, tensor.shape[CACHE_AXIS]
    return resized(buffer, CACHE_AXIS, length) if isinstance(buffer, DeviceArray) else buffer[:, :, :length]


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
