"""Runs a graph that appends to its key-value caches in place, in buffers that have room to grow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import CACHE_AXIS, IN_PLACE_CACHES, KEPT_POSITIONS, STEADY_LOGITS
from tracemark.runtime.gpu.arrays import on_gpu, resized
from tracemark.runtime.gpu.memory import Gpu
from tracemark.runtime.onnxruntime.binding import GpuBinding
from tracemark.runtime.states import Cache, Dense, Tensor, as_array, as_dense
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Signature
from tracemark.signatures.size_checker import SizeChecker

_LEAST_CAPACITY = 64


@dataclass(frozen=True, slots=True)
class SeveralLogits:
    """Says that a decoder has an optional `input` for the number of last positions that each give a row of logits."""

    input: str
    is_steady: bool
    """Whether the number of tokens in a call changes the logits only by the rounding of float32."""


class CacheBinding:
    """Runs a session with each cache's buffer as both the input and the output that updates it."""

    def __init__(
        self, session: ort.InferenceSession, signature: Signature, path: str, gpu_binding: GpuBinding | None
    ) -> None:
        self._on_gpu = gpu_binding
        self._session, self._sizes = session, SizeChecker(replace(signature, conditions=()))
        self._outputs = [spec.name for spec in signature.outputs]
        # The entry point has checked its inputs, so one of each declared shape tells all the sizes.
        self._telling = list({spec.shape: spec.name for spec in signature.inputs}.values())
        updates = {spec.updates: spec for spec in signature.outputs}
        try:
            positions = session.get_modelmeta().custom_metadata_map[IN_PLACE_CACHES].split()
            caches = [updates[signature.inputs[int(position)].name] for position in positions]
            # Any weights that were made inputs come after it.
            optional, metadata = session.get_overridable_initializers(), session.get_modelmeta().custom_metadata_map
            self._spare, kept = optional[0].name, metadata.get(KEPT_POSITIONS)
            self.several_logits = SeveralLogits(optional[int(kept)].name, STEADY_LOGITS in metadata) if kept else None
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
    def of(
        session: ort.InferenceSession, signature: Signature, path: str, gpu_binding: GpuBinding | None
    ) -> "CacheBinding | None":
        """Return a binding, or None if there are no caches or they would be copied to another device anyway."""
        has_caches = IN_PLACE_CACHES in session.get_modelmeta().custom_metadata_map
        can_stay = gpu_binding or session.get_providers() == ["CPUExecutionProvider"]
        return CacheBinding(session, signature, path, gpu_binding) if has_caches and can_stay else None

    def run(self, inputs: Mapping[str, Tensor], control: ort.RunOptions | None) -> Sequence[Tensor]:
        values = {name: int(as_array(inputs[name])) for name in self._sizes.sizes_by_value}
        sizes = self._sizes.check({name: inputs[name].shape for name in self._telling}, values)
        lengths = {text: formula(sizes) for text, formula in self._formulas.items()}
        capacities = {text: _capacity(length) for text, length in lengths.items()}
        gpu = self._on_gpu.gpu if self._on_gpu else None
        caches, spare = {}, []
        for name, output in self.updates.items():
            past, text = inputs[name], self._lengths[output]
            caches[output] = _extended(past, lengths[text], capacities[text], gpu)
            spare.append(capacities[text] - past.shape[CACHE_AXIS])
        others = {name: as_dense(inputs[name]) for name in self._other_inputs}
        if self.several_logits and (kept := self.several_logits.input) in inputs:
            others[kept] = as_dense(inputs[kept])
        others[self._spare] = np.array(spare, np.int64)
        results: dict[str, Tensor] = {**caches}
        if self._on_gpu:
            buffers = {output: on_gpu(self._on_gpu.gpu, cache.buffer) for output, cache in caches.items()}
            others |= {name: buffers[output] for name, output in self.updates.items()}
            results |= self._on_gpu.run(others, control, buffers)
        else:
            results |= self._run_on_host(others, caches, control)
        return [results[name] for name in self._outputs]

    def _run_on_host(
        self, others: Mapping[str, Dense], caches: Mapping[str, Cache], control: ort.RunOptions | None
    ) -> dict[str, Dense]:
        binding = self._session.io_binding()
        for name in self._fresh:
            binding.bind_output(name)
        for name, output in self.updates.items():
            binding.bind_ortvalue_input(name, caches[output].value)
            binding.bind_ortvalue_output(output, caches[output].value)
        # The binding does not keep an array alive in every version of ONNX Runtime.
        values = {name: ort.OrtValue.ortvalue_from_numpy(np.asarray(one, order="C")) for name, one in others.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        self._session.run_with_iobinding(binding, control)
        made = binding.get_outputs_as_ortvaluevector()
        return {name: made[index].numpy() for index, name in enumerate(self._fresh)}


def _extended(tensor: Tensor, length: int, capacity: int, gpu: Gpu | None) -> Cache:
    """Return a cache of this length. Anything but a cache with that room is copied to a buffer, and never written."""
    before, after = tensor.shape[:CACHE_AXIS], tensor.shape[CACHE_AXIS + 1 :]
    shape = (*before, length, *after)
    if isinstance(tensor, Cache) and tensor.buffer.shape[CACHE_AXIS] == capacity:
        return Cache(tensor.buffer, tensor.value, shape)
    if gpu:
        return Cache(resized(on_gpu(gpu, as_dense(tensor)), CACHE_AXIS, capacity), None, shape)
    buffer = np.zeros((*before, capacity, *after), tensor.dtype)
    buffer[:, :, : tensor.shape[CACHE_AXIS]] = as_array(tensor)
    return Cache(buffer, ort.OrtValue.ortvalue_from_numpy(buffer), shape)


def _capacity(length: int) -> int:
    """Return the buffer size for a cache. It depends only on the length, as keys and values must agree."""
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
