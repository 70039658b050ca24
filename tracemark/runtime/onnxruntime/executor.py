"""Runs one part of an artifact on ONNX Runtime, and traces its failures to the source."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import onnxruntime as ort

from tracemark.debuginfo.node_names import Names, failed_nodes
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ArtifactError, ExecutionError, TracemarkError, UsageError, warn
from tracemark.formats.artifact import HALF_PRECISIONS, Artifact, StoredGraph
from tracemark.formats.onnx.mapped_codes import with_codes_read_in_place
from tracemark.formats.onnx.weights import ExternalWeight, with_weights_as_inputs
from tracemark.formats.providers import CUDA
from tracemark.runtime.forks import never_destroy_in_children, repair_in_children
from tracemark.runtime.gpu.memory import Gpu
from tracemark.runtime.onnxruntime.binding import GpuBinding, from_ort_value, to_ort_value
from tracemark.runtime.onnxruntime.caches import CacheBinding
from tracemark.runtime.onnxruntime.releases import check_release, is_before
from tracemark.runtime.onnxruntime.weight_mapping import gains_by_copying
from tracemark.runtime.states import Dense, Tensor
from tracemark.support.arrays import Array
from tracemark.support.mapped_files import mapped_files, unchanged
from tracemark.support.threads import LOAD_CANCELLATION, stop_if_cancelled

Provider = str | tuple[str, Mapping[str, Any]]
_Inputs = TypeVar("_Inputs", bound=Mapping[str, Tensor])
_Outputs = TypeVar("_Outputs")

_CPU = "CPUExecutionProvider"
_SLOWER_ON_CPU = ["SkipLayerNormFusion", "BiasGeluFusion"]
"""Optimizers whose fused kernel takes longer than the Add and the other op that it replaces."""
_CRASHING_ON_HALVES = ["MatmulTransposeFusion"]
"""Optimizers that can reach through the casts of a widened 16-bit graph, and leave a node that kills the process."""
_CRASHING_ON_BRANCHES = ["QDQPropagationTransformer"]
"""Optimizers that kill the process if they reach a tensor that a branch reads, as those of `low_memory` may."""
_FIRST_TO_BOUND_SPINNING = "1.26"
_FATAL_ONLY = 4
_GETTING_CUDA = (
    "CUDA needs the package onnxruntime-gpu in its place, never beside it. In Tracemark's clone, run "
    "`pip uninstall --yes onnxruntime && TRACEMARK_ONNXRUNTIME=onnxruntime-gpu pip install '.[cuda]'`"
)


@dataclass(frozen=True, slots=True)
class EngineOptions:
    threads: int | None
    providers: Sequence[Provider] | None
    low_memory: bool = False

    def __post_init__(self) -> None:
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise UsageError(f"threads must be a positive int, not {self.threads!r}")
        if isinstance(self.providers, str):
            raise UsageError(f"providers takes a list, such as [{self.providers!r}]")
        available = ort.get_available_providers()
        # ONNX Runtime would only warn, and run on the CPU.
        for name in self.provider_names:
            if name not in available:
                advice = f". {_GETTING_CUDA}" * (name == CUDA)
                raise UsageError(
                    f"the provider {name!r} is not available; this ONNX Runtime has {', '.join(available)}{advice}"
                )

    @property
    def provider_names(self) -> list[str]:
        return [one[0] if isinstance(one, tuple) else one for one in self.providers or ()]

    @property
    def is_on_cpu(self) -> bool:
        return self.provider_names in ([], [_CPU])


class Executor:
    """One part that is loaded on ONNX Runtime. A `graph` that is given stands in for the part's own.

    The `mapped` weights are not copied while it loads. Unless memory is low, it loads again at its first call, with a
    copy of those that it computes with. So only a part that is used pays for a copy of what it shares with others.
    """

    def __init__(
        self,
        artifact: Artifact,
        part: str,
        options: EngineOptions,
        settings: ort.SessionOptions | None = None,
        graph: StoredGraph | None = None,
        mapped: Sequence[ExternalWeight] = (),
    ) -> None:
        check_release(artifact)
        self._artifact = artifact
        self._name = part
        graph = graph or artifact.parts[part].graph()
        self._start_session = _session_starter(graph, options, settings)
        self._read_in_place = mapped_files(graph.data.values()) if graph.is_aligned else []
        self._has_threads = options.threads != 1 or not options.is_on_cpu
        self._callers: list[None] = []
        """An entry for each call that is under way. Unlike a count, a list can be changed without a lock."""
        self._restart: threading.Lock | None = None
        """A lock that is set while the session must be replaced: it is a parent process's, or lacks its copies."""
        in_place = with_codes_read_in_place(graph, mapped) if options.low_memory and options.is_on_cpu else graph
        self._model = with_weights_as_inputs(in_place, mapped).model
        self._start()
        if mapped and not options.low_memory and gains_by_copying(graph, mapped):
            self._model, self._restart = graph.model, threading.Lock()
        repair_in_children(self)
        self.cache_updates: Mapping[str, str] = self._caches.updates if self._caches else {}
        self.several_logits = self._caches.several_logits if self._caches else None
        self._warn_if_wider()

    def _start(self) -> None:
        try:
            self._session = self._start_session(self._model)
        except TracemarkError:
            raise
        except Exception as error:
            stop_if_cancelled()
            cause = _explain_failure(self._artifact, self._name, error)
            raise ArtifactError(f"ONNX Runtime cannot load {self._artifact.path}: {cause}") from error
        self._outputs = [one.name for one in self._session.get_outputs()]
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any(end.type == "tensor(bfloat16)" for end in ends)
        signature = self._artifact.parts[self._name].signature
        self._on_gpu = self._bind_gpu()
        self.gpu: Gpu | None = self._on_gpu.gpu if self._on_gpu else None
        caches = CacheBinding.of(self._session, signature, self._artifact.path, self._on_gpu)
        self._caches = None if self._has_bfloat16 and not self._on_gpu else caches

    def _bind_gpu(self) -> GpuBinding | None:
        try:
            return GpuBinding.of(self._session)
        except ExecutionError as error:
            if self._artifact.states or len(self._artifact.parts) > 1:
                warn(f"{self._artifact.path} copies its tensors to the host and back in each call, because {error}")
            return None

    def _after_fork(self) -> None:
        """Have the next call restart the session if it had threads or callers, whose locks stay held in a child."""
        if self._has_threads or self._callers or self._restart:
            self._restart = threading.Lock()

    def _warn_if_wider(self) -> None:
        halves = self._session.get_modelmeta().custom_metadata_map.get(HALF_PRECISIONS, "")
        is_widened = "bf16" in halves and self._artifact.format == "asset" and not self._artifact.provider
        if halves and (self.providers == [_CPU] or is_widened):
            warn(
                f"{self._artifact.path} has {halves} ops, which are computed in fp32 here: they gain no speed, and "
                "overflow may not show. `tracemark compare --simulate` runs them in their own precision"
            )

    @property
    def session(self) -> ort.InferenceSession:
        return self._session

    @property
    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    def run(self, inputs: Mapping[str, Array], control: ort.RunOptions | None) -> list[Array]:
        return self._call(self._run, inputs, control)

    def run_on_gpu(self, inputs: Mapping[str, Dense], control: ort.RunOptions | None) -> Sequence[Dense]:
        return self._call(self._run_on_gpu, inputs, control)

    def run_in_place(self, inputs: Mapping[str, Tensor], control: ort.RunOptions | None) -> Sequence[Tensor]:
        """Run, appending to the caches of `cache_updates`. The caches given must not be appended to again."""
        return self._call(self._run_in_place, inputs, control)

    def _call(
        self, run: Callable[[_Inputs, ort.RunOptions | None], _Outputs], inputs: _Inputs, control: ort.RunOptions | None
    ) -> _Outputs:
        if restart := self._restart:
            with restart:
                if self._restart:
                    self._start()
                    self._restart = None
        self._callers.append(None)
        try:
            if not self._read_in_place:
                return run(inputs, control)
            with unchanged(self._read_in_place):
                return run(inputs, control)
        except ArtifactError:
            raise
        except Exception as error:
            raise _run_failure(self._artifact, self._name, error, inputs) from error
        finally:
            self._callers.pop()

    def _run(self, inputs: Mapping[str, Array], control: ort.RunOptions | None) -> list[Array]:
        if self._has_bfloat16:
            given = {name: to_ort_value(array) for name, array in inputs.items()}
            return list(map(from_ort_value, self._session.run_with_ort_values(None, given, control)))
        outputs: list[Array] = self._session.run(self._outputs, inputs, control)
        return outputs

    def _run_on_gpu(self, inputs: Mapping[str, Dense], control: ort.RunOptions | None) -> Sequence[Dense]:
        assert self._on_gpu is not None
        return list(self._on_gpu.run(inputs, control, {}).values())

    def _run_in_place(self, inputs: Mapping[str, Tensor], control: ort.RunOptions | None) -> Sequence[Tensor]:
        assert self._caches is not None
        return self._caches.run(inputs, control)


def yield_cores(settings: ort.SessionOptions, repeats: bool = False) -> None:
    """Keep a session's threads from spinning on after a call, while another session needs their cores.

    Those of one that `repeats`, as a decoder does, wait just long enough for its next call, since waking them is slow.
    """
    if repeats and not is_before(_FIRST_TO_BOUND_SPINNING):
        settings.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    else:
        settings.add_session_config_entry("session.force_spinning_stop", "1")


def start_session(
    graph: StoredGraph, options: EngineOptions, settings: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """Start an ONNX Runtime session. It reads the weights in place without a reference, so `graph` must outlive it."""
    return _session_starter(graph, options, settings)(graph.model)


def _session_starter(
    graph: StoredGraph, options: EngineOptions, settings: ort.SessionOptions | None
) -> Callable[[bytes], ort.InferenceSession]:
    """Complete the settings, and return a function that starts a session with them, for a form of the graph."""
    settings = settings or ort.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    settings.log_severity_level = _FATAL_ONLY
    if options.low_memory or graph.has_caches_in_place:
        # It makes and keeps a plan of memory for each shape. Those would pin the heap between the weights that a call
        # expands, and a growing cache gives each call a new shape.
        settings.enable_mem_pattern = False
    settings.add_session_config_entry("session.prepack.enable_parallel", "1")
    if cancellation := LOAD_CANCELLATION.get():
        cancellation.on_request(partial(settings.set_load_cancellation_flag, True))
    if graph.is_aligned:
        settings.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if graph.data:
        buffers = list(graph.data.values())
        settings.add_external_initializers_from_files_in_memory(list(graph.data), buffers, list(map(len, buffers)))
    providers = list(options.providers or [_CPU])
    disabled = [
        # A provider that is given with options keeps the fusions of a default session.
        *_SLOWER_ON_CPU * (providers == [_CPU]),
        *_CRASHING_ON_HALVES * (options.is_on_cpu and HALF_PRECISIONS.encode() in graph.model),
        *_CRASHING_ON_BRANCHES * options.low_memory,
    ]

    def start(model: bytes) -> ort.InferenceSession:
        files = mapped_files(graph.data.values())
        with unchanged(files):
            # With its fallback, ONNX Runtime would move to the CPU when a provider fails, at the start or in a call.
            session = ort.InferenceSession(
                model, settings, providers, enable_fallback=False, disabled_optimizers=disabled
            )
        never_destroy_in_children(session)
        for file in files:
            file.release_pages()  # What has been copied is not read again.
        # Even without it, a provider whose libraries do not load is only logged and left out.
        if missing := [name for name in options.provider_names if name not in session.get_providers()]:
            raise UsageError(
                f"the provider {missing[0]!r} cannot start, as happens when its device, driver or libraries are "
                "missing; to run without it, leave it out of providers"
            )
        return session

    return start


def _run_failure(artifact: Artifact, part: str, error: Exception, inputs: Mapping[str, Tensor]) -> ExecutionError:
    runs = ((list(shape), list(names)) for shape, names in groupby(inputs, lambda name: inputs[name].shape))
    shapes = ", ".join(
        f"{names[0]} to {names[-1]} {shape}" if len(names) > 3 else ", ".join(f"{one} {shape}" for one in names)
        for shape, names in runs
    )
    failure = ExecutionError(f"{_explain_failure(artifact, part, error)}\nThe inputs' shapes were: {shapes}")
    if failed := _failed_operation(artifact, part, " ".join(str(error).split())):
        failure.origins = failed.origins
    return failure


def _explain_failure(artifact: Artifact, part: str, error: Exception) -> str:
    """Describe an error of ONNX Runtime by the source location of the node that failed, if it names one."""
    message = " ".join(str(error).split())
    failed = _failed_operation(artifact, part, message)
    if failed is None:
        return f"entry point {part!r} failed: {message}"
    cause = failed.metadata("requirement") or message.rpartition("Status Message: ")[2]
    places = "; ".join(dict.fromkeys(map(str, failed.origins)))
    return f"{failed.kind} failed at {places}: {cause}"


def _failed_operation(artifact: Artifact, part: str, message: str) -> OperationRecord | None:
    """Return the innermost node that the message names. A fused node keeps the name of a node or of a tensor."""
    if not (quoted := failed_nodes(message)):
        return None
    operations = (op for one in artifact.table.records if one.identifier == part for op in one.operations)
    named = {name: op for op in operations for name in (op.name, *op.outputs)}
    return next((named[stem] for stem in map(Names(named).stem, quoted) if stem), None)
