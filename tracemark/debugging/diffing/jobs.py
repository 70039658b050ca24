"""Runs one side of a gate on its inputs: as an app would, op by op, or under the profiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime as ort

from tracemark.debugging.dataflow import Result
from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.probing.probe import Probe
from tracemark.debugging.profiling import charging
from tracemark.debugging.profiling.profile import measure
from tracemark.debugging.reading import with_graphs
from tracemark.debuginfo.locations import Origin
from tracemark.formats.artifact import Artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor, yield_cores
from tracemark.runtime.pipeline import Pipeline
from tracemark.runtime.states import as_array
from tracemark.signatures.signature import Route
from tracemark.support.arrays import Array
from tracemark.support.differences import Tolerance, error_of

_PROFILED_RUNS = 7


@dataclass(frozen=True, slots=True)
class Job:
    """One side's entry point, with the inputs to run it on."""

    artifact: Artifact
    route: Route
    arrays: Mapping[str, Array]
    options: EngineOptions

    @staticmethod
    def of(artifact: Artifact, entrypoint: str | None, inputs: Inputs, options: EngineOptions) -> "Job":
        runnable = with_graphs(artifact, entrypoint)
        route = runnable.route(entrypoint)
        return Job(runnable, route, route_inputs(runnable, route, inputs), options)

    def load(self) -> Callable[[], dict[str, Array]]:
        """Return a function that makes one call, from the same state each time."""
        pipeline, names = self._pipeline(), [spec.name for spec in self.route.signature.outputs]

        def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
            return dict(zip(names, map(as_array, pipeline.run(inputs, None)), strict=True))

        arrays = dict(self.arrays)
        return partial(pipeline.grouping.run, arrays, run) if pipeline.grouping else partial(run, arrays)

    def probe(self) -> Probe:
        return Probe(self.artifact, self.route, self.arrays, self.options.threads)

    def values(self, results: Iterable[Result]) -> dict[Result, Array]:
        """Run op by op, and return the values that these results last had."""
        specs = ((one, one.node.results[one.position]) for one in results)
        wanted = {(one.node.part, spec.name): one for one, spec in specs if spec}
        made = ((step.part, tensor) for step in self.probe().executions() for tensor in step.results)
        return {wanted[part, tensor.name]: tensor.array for part, tensor in made if (part, tensor.name) in wanted}

    def times(self, seconds: float) -> tuple[list[tuple[Origin, float]], int]:
        """Divide the time of a call among origins, and say in how many groups of rows it runs.

        A profile gives only the shares, since it does not take turns with the other side's.
        """
        timed = measure(self.artifact, self.route, self.arrays, self.options, _PROFILED_RUNS, 2)
        kernels = charging.kernel_times(timed.measurements, min)
        scale = seconds / (sum(kernel.seconds for kernel in kernels) or 1)
        origins = charging.origin_times(kernels, self.artifact.records())
        return [(origin, own * scale) for origin, own in origins], timed.groups

    def _pipeline(self) -> Pipeline:
        executors = {}
        for part in dict.fromkeys(step.part for step in self.route.steps):
            yield_cores(settings := ort.SessionOptions())
            executors[part] = Executor(self.artifact, part, self.options, settings)
        return Pipeline(self.artifact, self.route, executors)


def agreeing(old: Job, new: Job, tolerance: Tolerance, pairs: Sequence[tuple[Result, Result]]) -> set[Result]:
    """Return the new results that have the values of the old ones that they are paired with."""
    if not pairs:
        return set()
    before, after = old.values(was for was, _ in pairs), new.values(now for _, now in pairs)
    known = ((was, now) for was, now in pairs if was in before and now in after)
    with np.errstate(all="ignore"):
        return {now for was, now in known if error_of(before[was], after[now], tolerance) <= tolerance.limit}
