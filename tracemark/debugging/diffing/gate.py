"""Judges a new artifact against an old one: by its signature, its outputs, its size and its time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnxruntime as ort

from tracemark.debugging.comparing.artifact_reference import ArtifactReference
from tracemark.debugging.comparing.checking import check_against
from tracemark.debugging.comparing.comparison import Comparison
from tracemark.debugging.comparing.reference import Limits
from tracemark.debugging.dataflow import Result
from tracemark.debugging.diffing.blaming import Lineage, by_line, grown_lines
from tracemark.debugging.diffing.changes import Change
from tracemark.debugging.diffing.interfaces import Renaming
from tracemark.debugging.diffing.race import Run, race
from tracemark.debugging.diffing.sizes import bytes_by_origin, total_bytes
from tracemark.debugging.diffing.verdicts import GateCheck
from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.probing.probe import Probe
from tracemark.debugging.profiling import charging
from tracemark.debugging.profiling.profile import measure
from tracemark.debugging.reading import with_graphs
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import byte_size, counted
from tracemark.debuginfo.locations import Origin
from tracemark.errors import ExecutionError, InputError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor
from tracemark.runtime.pipeline import Pipeline
from tracemark.runtime.states import as_array
from tracemark.signatures.signature import Route
from tracemark.support.arrays import Array
from tracemark.support.differences import Tolerance, error_of, worst_element

_LOCAL_SHARE = 0.1
"""The part of the limit on an output that one op must use up to be blamed, as in the tolerances of `compare`."""
_PROFILED_RUNS = 7


@dataclass(frozen=True, slots=True)
class _Job:
    """One side's entry point, with the inputs to run it on."""

    artifact: Artifact
    route: Route
    arrays: Mapping[str, Array]
    options: EngineOptions

    @staticmethod
    def of(artifact: Artifact, entrypoint: str | None, inputs: Inputs, options: EngineOptions) -> "_Job":
        runnable = with_graphs(artifact, entrypoint)
        route = runnable.route(entrypoint)
        return _Job(runnable, route, route_inputs(runnable, route, inputs), options)

    def load(self) -> Run:
        return partial(self._pipeline().run, self.arrays, None)

    def outputs(self) -> Iterator[dict[str, Array]]:
        """Yield the outputs of one call after another, each from the same state."""
        pipeline, names = self._pipeline(), [spec.name for spec in self.route.signature.outputs]
        while True:
            yield dict(zip(names, map(as_array, pipeline.run(self.arrays, None)), strict=True))

    def probe(self) -> Probe:
        return Probe(self.artifact, self.route, self.arrays, self.options.threads)

    def values(self, results: Iterable[Result]) -> dict[Result, Array]:
        """Run op by op, and return the values that these results last had."""
        specs = ((one, one.node.results[one.position]) for one in results)
        wanted = {(one.node.part, spec.name): one for one, spec in specs if spec}
        made = ((step.part, tensor) for step in self.probe().executions() for tensor in step.results)
        return {wanted[part, tensor.name]: tensor.array for part, tensor in made if (part, tensor.name) in wanted}

    def times(self, seconds: float) -> list[tuple[Origin, float]]:
        """Divide the time of a call among origins. A profile gives only the shares, since it is not interleaved."""
        timed = measure(self.artifact, self.route, self.arrays, self.options, _PROFILED_RUNS, 2)
        kernels = charging.kernel_times(timed.measurements, min)
        scale = seconds / (sum(kernel.seconds for kernel in kernels) or 1)
        return [(origin, own * scale) for origin, own in charging.origin_times(kernels, self.artifact.records())]

    def _pipeline(self) -> Pipeline:
        executors = {}
        for part in dict.fromkeys(step.part for step in self.route.steps):
            settings = ort.SessionOptions()
            # Its threads would otherwise spin on after a call, and take the cores from the other side's.
            settings.add_session_config_entry("session.force_spinning_stop", "1")
            executors[part] = Executor(self.artifact, part, self.options, settings)
        return Pipeline(self.artifact, self.route, executors)


class _CannotRun(Exception):
    """The new artifact fails on inputs that the old one takes, which is a finding and not an error of the caller's."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the new artifact cannot run these inputs: {' '.join(str(error).split())}")
        self.origins: Sequence[Origin] = error.origins if isinstance(error, ExecutionError) else ()


@dataclass(frozen=True)
class Gate:
    old: Artifact
    new: Artifact
    sources: Sources
    """The source of the new artifact, in which all blame lies."""
    signature_changes: Sequence[Change]
    lineages: Mapping[str, Lineage]
    """The entry points that both artifacts have, by their new names."""
    inputs: Inputs
    entrypoint: str | None
    options: EngineOptions

    def check(self, name: str, limit: float) -> GateCheck:
        checks = {"signature": self._signature, "outputs": self._outputs, "size": self._size, "time": self._time}
        try:
            return checks[name](limit)
        except _CannotRun as failure:
            causes = [(origin.call_stack, "it fails here") for origin in failure.origins]
            return GateCheck(name, False, str(failure), None, by_line(causes, self.sources))

    def _signature(self, limit: float) -> GateCheck:
        changes = self.signature_changes
        causes = (
            (self.lineages[one.entrypoint].interface_cause(one) if one.entrypoint else (), one) for one in changes
        )
        blamed = by_line(((stack, str(change)) for stack, change in causes), self.sources)
        return GateCheck("signature", not changes, counted(len(changes), "change"), None, blamed)

    def _outputs(self, limit: float) -> GateCheck:
        old, new, expected, again, found = self._first_calls
        tolerance = Tolerance(limit, 0.0, is_averaged=False, is_narrow=True)
        renamed = Renaming(old.route.signature, new.route.signature).tensors
        expected, again = ({renamed.get(name, name): one for name, one in side.items()} for side in (expected, again))
        if gone := [name for name in expected if name not in found]:
            return GateCheck("outputs", False, f"the new artifact has no output {gone[0]}")
        with np.errstate(all="ignore"):
            chance = [name for name in expected if error_of(expected[name], again[name], tolerance) > limit]
            errors = {name: error_of(expected[name], found[name], tolerance) for name in expected if name not in chance}
            worst = max(errors, key=errors.__getitem__, default="")
            drifted = [name for name, error in errors.items() if error > limit]
            element = worst_element(expected[worst], found[worst], tolerance) if drifted else ""
        error, left_out = errors.get(worst, 0.0), f"; left out, as chance decides: {', '.join(chance)}" * bool(chance)
        if not drifted:
            return GateCheck("outputs", True, f"the largest error is {error:.2g} (limit {limit:.2g}){left_out}", error)
        others = f"; {counted(len(drifted) - 1, 'other output')} drifted too" * (len(drifted) > 1)
        summary = f"{worst} has an error of {error:.2g} (limit {limit:.2g}): {element}{others}{left_out}"
        agreeing = partial(_agreeing, old, new, replace(tolerance, limit=limit * _LOCAL_SHARE))
        causes = self.lineages[new.route.signature.name].drift_causes(
            drifted, self._comparison(old, new, limit), agreeing
        )
        change = error if math.isfinite(error) else None
        return GateCheck("outputs", False, summary, change, by_line(causes, self.sources))

    def _size(self, limit: float) -> GateCheck:
        before, after = total_bytes(self.old), total_bytes(self.new)
        change = after / before - 1
        summary = f"{byte_size(before)} -> {byte_size(after)}, {change:+.1%} (limit {limit:+.1%})"
        if after <= before * (1 + limit):
            return GateCheck("size", True, summary, change)
        costs = bytes_by_origin(self.old), bytes_by_origin(self.new)
        causes = grown_lines(*costs, self.lineages.values(), lambda count: byte_size(round(count)))
        named = ((stack, detail if stack else f"added files: {detail}") for stack, detail in causes)
        return GateCheck("size", False, summary, change, by_line(named, self.sources))

    def _time(self, limit: float) -> GateCheck:
        old, new, *_ = self._first_calls
        result = race(old.load, new.load, limit)
        before, after, change = result.old_seconds, result.old_seconds * result.ratio, result.ratio - 1
        summary = f"{_milliseconds(before)} -> {_milliseconds(after)} a call, {change:+.1%} (limit {limit:+.1%})"
        if not result.is_slower:
            doubt = ", but the times vary too much to be sure of that" * (change > limit)
            return GateCheck("time", True, summary + doubt, change)
        causes = grown_lines(old.times(before), new.times(after), self.lineages.values(), _milliseconds)
        return GateCheck("time", False, summary, change, by_line(causes, self.sources))

    @cached_property
    def _first_calls(self) -> tuple[_Job, _Job, dict[str, Array], dict[str, Array], dict[str, Array]]:
        """Both jobs, with the outputs of two calls of the old one and of one call of the new."""
        old = _Job.of(self.old, self.entrypoint, self.inputs, self.options)
        calls = old.outputs()
        expected, again = next(calls), next(calls)
        del calls
        name = None if len(self.old.routes) == len(self.new.routes) == 1 else old.route.signature.name
        try:
            new = _Job.of(self.new, name, self.inputs, self.options)
            return old, new, expected, again, next(new.outputs())
        except (InputError, UsageError, ExecutionError) as error:
            raise _CannotRun(error) from error

    def _comparison(self, old: _Job, new: _Job, limit: float) -> Comparison | None:
        """Compare op by op, unless the two have too little in common for that."""
        with suppress(UsageError, InputError, ExecutionError):
            reference = ArtifactReference(old.artifact, old.route.signature, ((), old.arrays), self.options.threads)
            return check_against(reference, new.probe(), Limits(limit * _LOCAL_SHARE, limit, 0.0), self.sources)
        return None


def _agreeing(old: _Job, new: _Job, tolerance: Tolerance, pairs: Sequence[tuple[Result, Result]]) -> set[Result]:
    if not pairs:
        return set()
    before, after = old.values(was for was, _ in pairs), new.values(now for _, now in pairs)
    known = ((was, now) for was, now in pairs if was in before and now in after)
    with np.errstate(all="ignore"):
        return {now for was, now in known if error_of(before[was], after[now], tolerance) <= tolerance.limit}


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f} ms"
