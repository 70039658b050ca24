"""Runs a graph that appends to its key-value caches in place, in buffers that have room to grow."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import CACHE_AXIS, CACHE_WINDOWS, IN_PLACE_CACHES, KEPT_POSITIONS, STEADY_LOGITS
from tracemark.runtime.gpu.arrays import on_gpu, resized
from tracemark.runtime.onnxruntime.binding import GpuBinding
from tracemark.runtime.states import BufferKey, Cache, Dense, Tensor, as_array, as_dense
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Signature
from tracemark.signatures.size_checker import SizeChecker

_LEAST_GROWTH, _LEAST_DROP = 128, 64
"""The fewest positions by which a buffer grows, and by which that of a window moves on."""


@dataclass(frozen=True, slots=True)
class SeveralLogits:
    """Says that a decoder has an optional `input` for the number of last positions that each give a row of logits."""

    input: str
    is_steady: bool
    """Whether the number of tokens in a call changes the logits only by the rounding of float32."""


class _Layout(NamedTuple):
    """How a cache of this shape lies in its buffer. It follows from sizes alone, so that keys and values agree."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    window: int
    dropped: int
    capacity: int


class CacheBinding:
    """Runs a session with each cache's buffer as both the input and the output that updates it."""

    def __init__(
        self, session: ort.InferenceSession, signature: Signature, path: str, gpu_binding: GpuBinding | None
    ) -> None:
        self._on_gpu = gpu_binding
        self._sizes = SizeChecker(replace(signature, conditions=()))
        self._outputs = [spec.name for spec in signature.outputs]
        # The entry point has checked its inputs, so one of each declared shape tells all the sizes.
        self._telling = list({spec.shape: spec.name for spec in signature.inputs}.values())
        updates = {spec.updates: spec for spec in signature.outputs}
        try:
            metadata, optional = session.get_modelmeta().custom_metadata_map, session.get_overridable_initializers()
            caches = [updates[signature.inputs[int(position)].name] for position in metadata[IN_PLACE_CACHES].split()]
            # Any weights that were made inputs come after these.
            self._spare, kept = optional[0].name, metadata.get(KEPT_POSITIONS)
            self.several_logits = SeveralLogits(optional[int(kept)].name, STEADY_LOGITS in metadata) if kept else None
            windows, self._dropped = [0] * len(caches), None
            if CACHE_WINDOWS in metadata and not gpu_binding:
                windows, self._dropped = [abs(int(one)) for one in metadata[CACHE_WINDOWS].split()], optional[1].name
            self._caches = [
                (str(spec.updates), spec.name, str(spec.shape[CACHE_AXIS]), window)
                for spec, window in zip(caches, windows, strict=True)
            ]
            """The input, the output, the output's length and the window of each cache."""
            texts = {text for _, _, text, _ in self._caches}
            self._formulas = {one: size_expressions.formula(size_expressions.parse(one)) for one in texts}
        except (LookupError, ValueError) as error:
            raise ArtifactError(f"{path} is damaged: the caches of {signature.name!r} do not fit it") from error
        self.updates = {str(spec.updates): spec.name for spec in caches}
        """The output for each cache."""
        self._other_inputs = [spec.name for spec in signature.inputs if spec.name not in self.updates]
        fresh = [name for name in self._outputs if name not in self.updates.values()]
        self._on_host = _HostBinding(session, self.updates, fresh)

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
        caches, spare = self._extended(inputs, {text: formula(sizes) for text, formula in self._formulas.items()})
        others = {name: as_dense(inputs[name]) for name in self._other_inputs}
        if self.several_logits and (kept := self.several_logits.input) in inputs:
            others[kept] = as_dense(inputs[kept])
        others[self._spare] = np.array(spare, np.int64)
        if self._dropped:
            others[self._dropped] = np.array([caches[output].dropped for output in self.updates.values()], np.int64)
        results: dict[str, Tensor] = {**caches}
        if self._on_gpu:
            buffers = {output: on_gpu(self._on_gpu.gpu, cache.buffer) for output, cache in caches.items()}
            others |= {name: buffers[output] for name, output in self.updates.items()}
            results |= self._on_gpu.run(others, control, buffers)
        else:
            results |= self._on_host.run(others, caches, control)
        return [results[name] for name in self._outputs]

    def _extended(self, inputs: Mapping[str, Tensor], lengths: Mapping[str, int]) -> tuple[dict[str, Cache], list[int]]:
        """Return each output's cache, and how much longer its buffer is than the input.

        Anything but a cache with just the right room is copied to a new buffer, and never written to.
        """
        spare = []
        caches: dict[str, Cache] = {}
        moving: dict[_Layout, dict[str, Tensor]] = defaultdict(dict)
        for name, output, text, window in self._caches:
            past, length = inputs[name], lengths[text]
            rows, heads, before, features = past.shape
            shape = rows, heads, length, features
            # A plain tensor was given by the debugger or the check, which compare the whole of the result.
            dropped = _dropped(before, window) if window and isinstance(past, Cache) else 0
            capacity = _capacity(length - dropped)
            spare.append(capacity - before)
            if isinstance(past, Cache) and past.dropped == dropped and past.buffer.shape[CACHE_AXIS] == capacity:
                caches[output] = Cache(past.buffer, past.key, shape, window, dropped)
            else:
                moving[_Layout(shape, past.dtype, window, dropped, capacity)][output] = past
        for layout, pasts in moving.items():
            caches.update(zip(pasts, self._moved(layout, list(pasts.values())), strict=True))
        return caches, spare

    def _moved(self, layout: _Layout, pasts: Sequence[Tensor]) -> Iterator[Cache]:
        shape, dtype, window, dropped, capacity = layout
        if self._on_gpu:
            gpu = self._on_gpu.gpu
            yield from (Cache(resized(on_gpu(gpu, as_dense(one)), CACHE_AXIS, capacity), None, shape) for one in pasts)
            return
        # For one large block NumPy asks for huge pages, which are far quicker to fill and somewhat quicker to read.
        buffers = np.zeros((len(pasts), *shape[:CACHE_AXIS], capacity, *shape[CACHE_AXIS + 1 :]), dtype)
        for buffer, past in zip(buffers, pasts, strict=True):
            held, count = as_array(past.filled if isinstance(past, Cache) else past), past.shape[CACHE_AXIS] - dropped
            buffer[:, :, :count] = held[:, :, held.shape[CACHE_AXIS] - count :]
            yield Cache(buffer, BufferKey(), shape, window, dropped)


class _HostBinding:
    """Runs a session on caches in the host's memory. Binding them all takes long, so each set stays bound."""

    def __init__(self, session: ort.InferenceSession, updates: Mapping[str, str], fresh: Sequence[str]) -> None:
        self._session, self._updates, self._fresh = session, updates, fresh
        self._idle: WeakKeyDictionary[BufferKey, tuple[object, ort.IOBinding]] = WeakKeyDictionary()
        """By the first buffer, a binding and what else it is for. It holds only the buffers' addresses."""

    def run(
        self, others: Mapping[str, Dense], caches: Mapping[str, Cache], control: ort.RunOptions | None
    ) -> dict[str, Dense]:
        first, *rest = (cache.key for cache in caches.values())
        assert first is not None
        purpose = rest, list(others)
        known, binding = self._idle.pop(first, (None, None))
        binding = binding if binding and known == purpose else self._bound(caches)
        for name in self._fresh:
            binding.bind_output(name)
        # The binding does not keep an array alive in every version of ONNX Runtime.
        values = {name: ort.OrtValue.ortvalue_from_numpy(np.asarray(one, order="C")) for name, one in others.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        self._session.run_with_iobinding(binding, control)
        self._idle[first] = purpose, binding
        made = binding.get_outputs_as_ortvaluevector()
        return {name: made[index].numpy() for index, name in enumerate(self._fresh)}

    def _bound(self, caches: Mapping[str, Cache]) -> ort.IOBinding:
        binding = self._session.io_binding()
        for name in self._fresh:
            binding.bind_output(name)  # They come first among the results.
        for name, output in self._updates.items():
            buffer = as_array(caches[output].buffer)
            place = "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data
            binding.bind_input(name, *place)
            binding.bind_output(output, *place)
        return binding


@lru_cache(maxsize=64)
def _capacity(length: int) -> int:
    """Return the size of a buffer for so many positions. It has room for the next, and grows by up to a quarter."""
    step = max(_LEAST_GROWTH, 1 << length.bit_length() >> 3)
    return (length // step + 1) * step


def _dropped(length: int, window: int) -> int:
    """Return how many positions to drop before a call. It moves in steps, since each change copies the window."""
    step = max(_LEAST_DROP, window // 4)
    return max(length - window + 1, 0) // step * step
