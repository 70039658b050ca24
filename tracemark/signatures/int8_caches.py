"""Turns the codes of an int8 cache into the floats that they stand for, and back.

Such a cache is a state of int8. Its scales, one for each head and feature, are a further state that no call changes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from tracemark.signatures.signature import Signature, TensorSpec
from tracemark.support.arrays import Array


def scales_name(cache: str) -> str:
    return f"{cache}:scales"


class Int8Caches:
    """The int8 caches among some states, as one entry point takes and gives them."""

    def __init__(self, signature: Signature, states: Mapping[str, Array]) -> None:
        specs = (one for one in (*signature.inputs, *signature.outputs) if one.dtype == "int8")
        self._scales = {
            spec.name: states[name] for spec in specs if (name := scales_name(spec.updates or spec.name)) in states
        }
        self.signature = replace(
            signature, inputs=self._in_floats(signature.inputs), outputs=self._in_floats(signature.outputs)
        )
        """The signature with the caches in float32, as the model has them."""

    def __bool__(self) -> bool:
        return bool(self._scales)

    def __contains__(self, name: str) -> bool:
        return name in self._scales

    def floats(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return inputs or outputs, with the values of the caches among them in place of their codes."""
        return {name: one * self._scales[name] if name in self else one for name, one in arrays.items()}

    def codes(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return inputs or outputs, with the nearest codes in place of the values of the caches among them."""
        return {
            name: np.clip(np.round(one / self._scales[name]), -128, 127).astype(np.int8) if name in self else one
            for name, one in arrays.items()
        }

    def _in_floats(self, specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(replace(spec, dtype="float32") if spec.name in self else spec for spec in specs)
