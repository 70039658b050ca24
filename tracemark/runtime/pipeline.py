"""Runs the parts of one entry point in turn."""

import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

import onnxruntime as ort

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.formats.providers import CPU
from tracemark.runtime.gpu.arrays import may_share_memory
from tracemark.runtime.gpu.memory import Gpu
from tracemark.runtime.grouping import Grouping
from tracemark.runtime.onnxruntime.executor import Executor
from tracemark.runtime.states import Cache, Dense, Tensor, as_array, as_dense
from tracemark.signatures.signature import Route, Signature, Step
from tracemark.signatures.validation import wiring_fault
from tracemark.support.arrays import Array


class PartRunner(Protocol):
    """A loaded part, on ONNX Runtime or on TensorRT."""

    @property
    def providers(self) -> list[str]: ...

    @property
    def gpu(self) -> Gpu | None:
        """The GPU in whose memory it can take and leave arrays."""

    def run(self, inputs: Mapping[str, Array], control: ort.RunOptions | None) -> list[Array]: ...

    def run_on_gpu(self, inputs: Mapping[str, Dense], control: ort.RunOptions | None) -> Sequence[Dense]:
        """Run on arrays from the host or the GPU, write to none of them, and return new ones that stay on the GPU."""


class SharedRuns:
    """The results that let several pipelines run a part once, when they give it the very same arrays."""

    def __init__(self, pipelines: Iterable["Pipeline"]) -> None:
        uses = Counter(executor for pipeline in pipelines for executor in set(pipeline.executors))
        self._runs: dict[PartRunner, list[tuple[list[Tensor], Sequence[Dense]]]] = {
            executor: [] for executor, count in uses.items() if count > 1
        }

    def run(self, executor: PartRunner, inputs: list[Tensor], run: Callable[[], Sequence[Dense]]) -> Sequence[Dense]:
        """Return what the executor gave earlier for these inputs, or else what `run` gives."""
        runs = self._runs.get(executor, [])
        for earlier, results in runs:
            if all(map(operator.is_, earlier, inputs)):
                return results
        runs.append((inputs, run()))
        return runs[-1][1]

    def holds(self, array: Dense) -> bool:
        return any(array is result for runs in self._runs.values() for _, results in runs for result in results)

    def forget(self, written: Dense) -> None:
        """Drop the runs that read memory which has since been written to. No input shares a cache's."""
        for runs in self._runs.values():
            runs[:] = [
                (inputs, results)
                for inputs, results in runs
                if not any(not isinstance(read, Cache) and may_share_memory(written, read) for read in inputs)
            ]


class Pipeline:
    """A route that is ready to run, with each step bound to its part's executor."""

    def __init__(self, artifact: Artifact, route: Route, executors: Mapping[str, PartRunner]) -> None:
        signatures = {name: part.signature for name, part in artifact.parts.items()}
        if fault := wiring_fault(route, signatures, [state.spec for state in artifact.states]):
            raise ArtifactError(f"{artifact.path} is damaged: {fault}")
        self._outputs = [spec.name for spec in route.signature.outputs]
        last_reader = {name: step for step in route.steps for name in step.inputs if name not in self._outputs}
        self._steps = [
            (
                executors[step.part],
                list(zip([spec.name for spec in artifact.parts[step.part].signature.inputs], step.inputs, strict=True)),
                step.outputs,
                [name for name, reader in last_reader.items() if reader is step],
                _appends_in_place(executors[step.part], step, route, artifact),
            )
            for step in route.steps
        ]
        is_whole = route == Route.whole(route.signature) and signatures[route.signature.name] == route.signature
        self.whole = self._steps[0][0] if is_whole else None
        """The only part, if it takes and gives just what the entry point does."""
        in_place = self._steps[0][-1] if is_whole else None
        self.several_logits = in_place.several_logits if in_place else None
        self.gpu = next((executor.gpu for executor in self.executors if executor.gpu), None)
        self.grouping = _grouping(route.signature, self.executors)
        read_only = {state.spec.name for state in artifact.states} - {spec.updates for spec in route.signature.outputs}
        self.states_read_on_gpu = {
            name for step in route.steps if executors[step.part].gpu for name in step.inputs if name in read_only
        }
        """The states that a part on the GPU reads, and that would never get there as a result."""

    @property
    def providers(self) -> list[str]:
        return list(dict.fromkeys(name for executor in self.executors for name in executor.providers))

    @property
    def executors(self) -> list[PartRunner]:
        return [executor for executor, *_ in self._steps]

    def run(
        self,
        inputs: Mapping[str, Tensor],
        control: ort.RunOptions | None,
        shared: SharedRuns | None = None,
        stay_on_gpu: bool = False,
    ) -> list[Tensor]:
        """Run the steps and return the entry point's outputs. One is a `Cache` only if it updates a state.

        With `stay_on_gpu`, what a part computes on a GPU is left there until a part on the host reads it.
        """
        if self.whole and (in_place := self._steps[0][-1]):
            # The only part takes the entry point's own names, and with them any optional input.
            return list(in_place.run_in_place(inputs, control))
        tensors = dict(inputs)
        for executor, bindings, outputs, spent, in_place in self._steps:
            results: Sequence[Tensor]
            if in_place:
                results = in_place.run_in_place({own: tensors[name] for own, name in bindings}, control)
            elif shared:
                run = partial(_run_part, executor, bindings, tensors, control, stay_on_gpu)
                results = shared.run(executor, [tensors[name] for _, name in bindings], run)
            else:
                results = _run_part(executor, bindings, tensors, control, stay_on_gpu)
            tensors.update(zip(outputs, results, strict=True))
            for name in spent:
                del tensors[name]
        return [tensors[name] for name in self._outputs]


def _grouping(signature: Signature, executors: Sequence[PartRunner]) -> Grouping | None:
    """Return a grouping for the CPU alone. Elsewhere small calls cost more than padding, and new shapes can be slow."""
    sessions = [one.session for one in executors if isinstance(one, Executor) and one.providers == [CPU]]
    if not signature.rows or not sessions or len(sessions) < len(executors):
        return None
    threads = sessions[0].get_session_options().intra_op_num_threads
    return Grouping(signature, signature.rows, threads or os.cpu_count() or 1)


def _run_part(
    executor: PartRunner,
    bindings: Sequence[tuple[str, str]],
    tensors: Mapping[str, Tensor],
    control: ort.RunOptions | None,
    stay_on_gpu: bool,
) -> Sequence[Dense]:
    if stay_on_gpu and executor.gpu:
        return executor.run_on_gpu({own: as_dense(tensors[name]) for own, name in bindings}, control)
    return executor.run({own: as_array(tensors[name]) for own, name in bindings}, control)


def _appends_in_place(executor: PartRunner, step: Step, route: Route, artifact: Artifact) -> Executor | None:
    """Return the executor if it may append in place: each of its caches is a state that it also updates."""
    if not isinstance(executor, Executor) or not executor.cache_updates:
        return None
    part = artifact.parts[step.part].signature
    given = dict(zip([spec.name for spec in (*part.inputs, *part.outputs)], step.inputs + step.outputs, strict=True))
    states = {state.spec.name for state in artifact.states}
    updates = {(spec.updates, spec.name) for spec in route.signature.outputs if spec.updates in states}
    return executor if all((given[old], given[new]) in updates for old, new in executor.cache_updates.items()) else None
