"""The state between calls: its initial values, and the key-value caches that a graph appends to in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np
import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import CACHE_AXIS, IN_PLACE_CACHES, Artifact
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Signature
from tracemark.signatures.size_checker import SizeChecker
from tracemark.support.arrays import Array, numpy_dtype

_LEAST_CAPACITY = 64


class Cache:
    """The filled start of a buffer. Appending gives another, and leaves this one valid in case the call fails."""

    __slots__ = ("buffer", "shape", "value")

    def __init__(self, buffer: Array, value: ort.OrtValue, shape: tuple[int, ...]) -> None:
        self.buffer, self.value, self.shape = buffer, value, shape


Tensor: TypeAlias = Array | Cache


def as_array(tensor: Tensor) -> Array:
    return tensor.buffer[:, :, : tensor.shape[CACHE_AXIS]] if isinstance(tensor, Cache) else tensor


class CacheBinding:
    """Runs a session with each cache's buffer as both the input and the output that updates it."""

    def __init__(self, session: ort.InferenceSession, signature: Signature, path: str) -> None:
        self._session, self._sizes = session, SizeChecker(replace(signature, conditions=()))
        self._outputs = [spec.name for spec in signature.outputs]
        # The entry point has checked its inputs, so one of each declared shape tells all the sizes.
        self._telling = list({spec.shape: spec.name for spec in signature.inputs}.values())
        updates = {spec.updates: spec for spec in signature.outputs}
        """The name of the output that updates each cache."""
        try:
            positions = session.get_modelmeta().custom_metadata_map[IN_PLACE_CACHES].split()
            caches = [updates[signature.inputs[int(position)].name] for position in positions]
            # Any weights that were made inputs come after it.
            self._spare = session.get_overridable_initializers()[0].name
            self._lengths = {spec.name: str(spec.shape[CACHE_AXIS]) for spec in caches}
            self._formulas = {
                one: size_expressions.formula(size_expressions.parse(one)) for one in self._lengths.values()
            }
        except (LookupError, ValueError) as error:
            raise ArtifactError(f"{path} is damaged: the caches of {signature.name!r} do not fit it") from error
        self.updates = {str(spec.updates): spec.name for spec in caches}
        """The output for each cache."""
        self._other_inputs = [spec.name for spec in signature.inputs if spec.name not in self.updates]
        self._fresh = [name for name in self._outputs if name not in self._lengths]

    @staticmethod
    def of(session: ort.InferenceSession, signature: Signature, path: str) -> "CacheBinding | None":
        """Return a binding, or None if there are no caches or they would be copied to another device anyway."""
        has_caches = IN_PLACE_CACHES in session.get_modelmeta().custom_metadata_map
        is_on_cpu = session.get_providers() == ["CPUExecutionProvider"]
        return CacheBinding(session, signature, path) if has_caches and is_on_cpu else None

    def run(self, inputs: Mapping[str, Tensor], control: ort.RunOptions | None) -> Sequence[Tensor]:
        values = {name: int(as_array(inputs[name])) for name in self._sizes.sizes_by_value}
        sizes = self._sizes.check({name: inputs[name].shape for name in self._telling}, values)
        lengths = {text: formula(sizes) for text, formula in self._formulas.items()}
        capacities = {text: _capacity(length) for text, length in lengths.items()}
        binding, spare = self._session.io_binding(), []
        results: dict[str, Tensor] = {}
        for name in self._fresh:
            binding.bind_output(name)
        for name, output in self.updates.items():
            past, text = inputs[name], self._lengths[output]
            results[output] = cache = _extended(past, lengths[text], capacities[text])
            spare.append(capacities[text] - past.shape[CACHE_AXIS])
            binding.bind_ortvalue_input(name, cache.value)
            binding.bind_ortvalue_output(output, cache.value)
        others = {name: np.asarray(as_array(inputs[name]), order="C") for name in self._other_inputs}
        others[self._spare] = np.array(spare, np.int64)
        for name, array in others.items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        self._session.run_with_iobinding(binding, control)
        made = binding.get_outputs_as_ortvaluevector()
        results |= {name: made[index].numpy() for index, name in enumerate(self._fresh)}
        return [results[name] for name in self._outputs]


def _extended(tensor: Tensor, length: int, capacity: int) -> Cache:
    """Return a cache of this length. A plain array or a full cache is copied to a buffer first, and never written."""
    before, after = tensor.shape[:CACHE_AXIS], tensor.shape[CACHE_AXIS + 1 :]
    if isinstance(tensor, Cache) and tensor.buffer.shape[CACHE_AXIS] == capacity:
        return Cache(tensor.buffer, tensor.value, (*before, length, *after))
    present = as_array(tensor)
    buffer = np.zeros((*before, capacity, *after), present.dtype)
    buffer[:, :, : tensor.shape[CACHE_AXIS]] = present
    return Cache(buffer, ort.OrtValue.ortvalue_from_numpy(buffer), (*before, length, *after))


def _capacity(length: int) -> int:
    """Return the buffer size for a cache. It depends only on the length, as keys and values must agree."""
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())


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
