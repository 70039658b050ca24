"""Runs one part of an artifact on ONNX Runtime, and traces its failures to the source."""

import ctypes
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import onnxruntime as ort

from tracemark.errors import ArtifactError, ExecutionError, TracemarkWarning, UsageError
from tracemark.formats.artifact import HALF_PRECISIONS, Artifact, StoredGraph
from tracemark.formats.records import OperationRecord
from tracemark.runtime.caches import CacheBinding, Tensor
from tracemark.runtime.inputs import Array, numpy_dtype

Provider = str | tuple[str, Mapping[str, Any]]

_CPU = "CPUExecutionProvider"
_SLOWER_ON_CPU = ["SkipLayerNormFusion"]
"""The fused kernel takes longer than the Add and LayerNormalization it replaces."""
_CRASHING_ON_HALVES = ["MatmulTransposeFusion"]
"""Reaching through the casts of a widened 16-bit graph, it can leave a dangling node that kills the process."""
_FATAL_ONLY = 4
_ONNX_BFLOAT16 = 16
_NODE_NAME = re.compile(r"[A-Za-z]+_\d+")


@dataclass(frozen=True, slots=True)
class EngineOptions:
    threads: int | None
    providers: Sequence[Provider] | None

    def __post_init__(self) -> None:
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise UsageError(f"threads must be a positive int, not {self.threads!r}")
        if isinstance(self.providers, str):
            raise UsageError(f"providers takes a list, such as [{self.providers!r}]")
        available = ort.get_available_providers()
        # ONNX Runtime would only warn, and run on the CPU.
        for provider in self.providers or ():
            if (name := provider[0] if isinstance(provider, tuple) else provider) not in available:
                raise UsageError(
                    f"the provider {name!r} is not available; this ONNX Runtime has {', '.join(available)}"
                )


def start_session(
    graph: StoredGraph, options: EngineOptions, settings: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """The session reads the mapped weights in place and holds no reference to them, so `graph` must outlive it."""
    settings = settings or ort.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    settings.log_severity_level = _FATAL_ONLY
    if graph.is_aligned:
        settings.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if graph.data:
        buffers = list(graph.data.values())
        settings.add_external_initializers_from_files_in_memory(list(graph.data), buffers, list(map(len, buffers)))
    providers = list(options.providers or [_CPU])
    has_halves = HALF_PRECISIONS.encode() in graph.model
    disabled = [*_SLOWER_ON_CPU, *(_CRASHING_ON_HALVES if has_halves else [])] if providers == [_CPU] else []
    return ort.InferenceSession(graph.model, settings, providers, enable_fallback=False, disabled_optimizers=disabled)


class Executor:
    def __init__(
        self, artifact: Artifact, part: str, options: EngineOptions, settings: ort.SessionOptions | None = None
    ) -> None:
        self._artifact = artifact
        self._name = part
        graph = artifact.parts[part].graph()
        self._mapped = graph.data
        try:
            self._session = start_session(graph, options, settings)
        except Exception as error:
            raise ArtifactError(f"ONNX Runtime cannot load {artifact.path}: {self._explain(error)}") from error
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any(end.type == "tensor(bfloat16)" for end in ends)
        signature = artifact.parts[part].signature
        self._caches = None if self._has_bfloat16 else CacheBinding.of(self._session, signature, artifact.path)
        self.cache_updates: Mapping[str, str] = self._caches.updates if self._caches else {}
        self._warn_if_wider()

    def _warn_if_wider(self) -> None:
        halves = self._session.get_modelmeta().custom_metadata_map.get(HALF_PRECISIONS, "")
        if halves and (self.providers == [_CPU] or ("bf16" in halves and self._artifact.format == "asset")):
            warnings.warn(
                f"{self._artifact.path} has {halves} ops, which are computed in fp32 here: they gain no speed, and "
                "overflow may not show. `tracemark compare --simulate` runs them in their own precision",
                TracemarkWarning,
                stacklevel=2,
            )

    @property
    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    def run(self, inputs: Mapping[str, Array], control: ort.RunOptions | None) -> list[Array]:
        try:
            if self._has_bfloat16:
                given = {name: _to_engine(array) for name, array in inputs.items()}
                return list(map(_from_engine, self._session.run_with_ort_values(None, given, control)))
            outputs: list[Array] = self._session.run(None, inputs, control)
        except Exception as error:
            raise self._failure(error, inputs) from error
        return outputs

    def run_in_place(self, inputs: Mapping[str, Tensor], control: ort.RunOptions | None) -> Sequence[Tensor]:
        """Appends to the caches of `cache_updates`, which must not be appended to again."""
        assert self._caches is not None
        try:
            return self._caches.run(inputs, control)
        except Exception as error:
            raise self._failure(error, inputs) from error

    def _failure(self, error: Exception, inputs: Mapping[str, Tensor]) -> ExecutionError:
        runs = ((list(shape), list(names)) for shape, names in groupby(inputs, lambda name: inputs[name].shape))
        shapes = ", ".join(
            f"{names[0]} to {names[-1]} {shape}" if len(names) > 3 else ", ".join(f"{one} {shape}" for one in names)
            for shape, names in runs
        )
        return ExecutionError(f"{self._explain(error)}\nThe inputs' shapes were: {shapes}")

    def _explain(self, error: Exception) -> str:
        message = " ".join(str(error).split())
        failed = self._failed_operation(message)
        if failed is None:
            return f"entry point {self._name!r} failed: {message}"
        cause = failed.metadata("requirement") or message.rpartition("Status Message: ")[2]
        places = "; ".join(dict.fromkeys(map(str, failed.origins)))
        return f"{failed.kind} failed at {places}: {cause}"

    def _failed_operation(self, message: str) -> OperationRecord | None:
        """The innermost node that the message names. A node that the engine fused keeps a name or a tensor's."""
        operations = (
            op for one in self._artifact.table.records if one.identifier == self._name for op in one.operations
        )
        named = {name: op for op in operations for name in (op.name, *op.outputs)}
        quoted = re.findall(r"Name:'([^']*)'|[Nn]ode \(([^)]*)\)|name '([^']*)'", message)
        for text in reversed(["".join(groups) for groups in quoted]):
            for candidate in (text, text.removesuffix("_nchwc"), *_NODE_NAME.findall(text)):
                if candidate in named:
                    return named[candidate]
        return None


def _to_engine(array: Array) -> ort.OrtValue:
    """ONNX Runtime's NumPy interface lacks bfloat16, so those tensors cross as raw bits."""
    array = np.asarray(array, order="C")
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_engine(value: ort.OrtValue) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), numpy_dtype("bfloat16"))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
