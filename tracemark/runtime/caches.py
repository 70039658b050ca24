"""Key-value caches that a graph appends to in place."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats import size_expressions
from tracemark.formats.artifact import CACHE_AXIS, IN_PLACE_CACHES
from tracemark.formats.signature import Signature
from tracemark.runtime.inputs import Array
from tracemark.runtime.sizes import SizeChecker

_LEAST_CAPACITY = 64


class Cache:
    """The start of a buffer. Appending gives another, and leaves this one valid in case the call fails."""

    __slots__ = ("buffer", "shape", "size", "value")

    def __init__(self, buffer: Array, length: int, value: ort.OrtValue | None = None) -> None:
        self.buffer, self.value = buffer, value
        self.shape = (*buffer.shape[:CACHE_AXIS], length, *buffer.shape[CACHE_AXIS + 1 :])
        self.size = math.prod(self.shape)

    @staticmethod
    def of(tensor: "Tensor") -> "Cache":
        """An array is only read: it moves to a buffer of the cache's own before anything is appended."""
        return tensor if isinstance(tensor, Cache) else Cache(tensor, tensor.shape[CACHE_AXIS])

    def extended(self, length: int) -> "Cache":
        """With room for that many positions. The capacity depends on nothing else, as keys and values must agree."""
        capacity = max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
        if self.value is not None and self.buffer.shape[CACHE_AXIS] == capacity:
            return Cache(self.buffer, length, self.value)
        buffer = np.zeros(Cache(self.buffer, capacity).shape, self.buffer.dtype)
        as_array(Cache(buffer, self.shape[CACHE_AXIS]))[...] = as_array(self)
        return Cache(buffer, length, ort.OrtValue.ortvalue_from_numpy(buffer))


Tensor: TypeAlias = Array | Cache


def as_array(tensor: Tensor) -> Array:
    return tensor.buffer[:, :, : tensor.shape[CACHE_AXIS]] if isinstance(tensor, Cache) else tensor


class CacheBinding:
    """Runs a session with each cache's buffer as both the input and the output that updates it."""

    def __init__(self, session: ort.InferenceSession, signature: Signature, path: str) -> None:
        self._session, self._sizes = session, SizeChecker(signature)
        self._outputs = [spec.name for spec in signature.outputs]
        updates = {spec.updates: spec for spec in signature.outputs}
        try:
            positions = session.get_modelmeta().custom_metadata_map[IN_PLACE_CACHES].split()
            caches = [updates[signature.inputs[int(position)].name] for position in positions]
            (self._spare,) = (one.name for one in session.get_overridable_initializers())
            self._lengths = {spec.name: str(spec.shape[CACHE_AXIS]) for spec in caches}
            self._formulas = {
                one: size_expressions.formula(size_expressions.parse(one)) for one in self._lengths.values()
            }
        except (LookupError, ValueError) as error:
            raise ArtifactError(f"{path} is damaged: the caches of {signature.name!r} do not fit it") from error
        self.updates = {str(spec.updates): spec.name for spec in caches}
        """The output for each cache."""

    @staticmethod
    def of(session: ort.InferenceSession, signature: Signature, path: str) -> "CacheBinding | None":
        """None if there are no caches, or if they would be copied to another device anyway."""
        has_caches = IN_PLACE_CACHES in session.get_modelmeta().custom_metadata_map
        is_on_cpu = session.get_providers() == ["CPUExecutionProvider"]
        return CacheBinding(session, signature, path) if has_caches and is_on_cpu else None

    def run(self, inputs: Mapping[str, Tensor], control: ort.RunOptions | None) -> Sequence[Tensor]:
        values = {name: int(as_array(inputs[name])) for name in self._sizes.sizes_by_value}
        sizes = self._sizes.check({name: tensor.shape for name, tensor in inputs.items()}, values)
        lengths = {text: formula(sizes) for text, formula in self._formulas.items()}
        binding, grown, spare = self._session.io_binding(), {}, []
        for name, output in self.updates.items():
            grown[output] = cache = Cache.of(inputs[name]).extended(lengths[self._lengths[output]])
            spare.append(cache.buffer.shape[CACHE_AXIS] - inputs[name].shape[CACHE_AXIS])
            binding.bind_ortvalue_input(name, cache.value)
        others = {
            name: np.asarray(as_array(one), order="C") for name, one in inputs.items() if name not in self.updates
        }
        others[self._spare] = np.array(spare, np.int64)
        for name, array in others.items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        fresh = [name for name in self._outputs if name not in grown]
        for name in fresh:
            binding.bind_output(name)
        for name, cache in grown.items():
            binding.bind_ortvalue_output(name, cache.value)
        self._session.run_with_iobinding(binding, control)
        made = binding.get_outputs_as_ortvaluevector()
        results: dict[str, Tensor] = {name: np.array(made[index].numpy()) for index, name in enumerate(fresh)}
        results |= grown
        return [results[name] for name in self._outputs]
