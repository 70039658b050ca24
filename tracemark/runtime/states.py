"""Builds the values that states start from."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from tracemark.formats.artifact import Artifact
from tracemark.runtime.caches import Tensor, as_array
from tracemark.signatures.signature import Signature
from tracemark.support.arrays import Array, numpy_dtype

_State = TypeVar("_State", bound=Tensor)


def initial_states(artifact: Artifact) -> dict[str, Array]:
    return {
        state.spec.name: np.frombuffer(bytes(state.initial()), numpy_dtype(state.spec.dtype)).reshape(
            [int(size) for size in state.spec.shape]
        )
        for state in artifact.states
    }


def with_empty_states_sized(
    signature: Signature, inputs: Mapping[str, Array], states: Mapping[str, _State]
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
        return np.zeros(shape, as_array(state).dtype)

    return {name: zeros(name, state) if 0 in state.shape else state for name, state in states.items()}


def _size(declared: int | str, known: Mapping[int | str, int], present: int) -> int:
    return declared if isinstance(declared, int) else known.get(declared, present)
