"""Judges a new artifact against an old one: by its signature, its outputs, its size and its time."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tracemark.debugging.comparing.artifact_reference import ArtifactReference
from tracemark.debugging.comparing.checking import check_against
from tracemark.debugging.comparing.comparison import Comparison
from tracemark.debugging.comparing.reference import Limits
from tracemark.debugging.diffing.blaming import Cause, Lineage, by_line, grown_lines
from tracemark.debugging.diffing.changes import Change
from tracemark.debugging.diffing.interfaces import Renaming
from tracemark.debugging.diffing.jobs import Job, agreeing
from tracemark.debugging.diffing.race import race
from tracemark.debugging.diffing.sizes import bytes_by_origin, total_bytes
from tracemark.debugging.diffing.verdicts import GateCheck
from tracemark.debugging.feeding import Inputs
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import byte_size, counted, told_apart
from tracemark.debuginfo.locations import Origin
from tracemark.errors import ExecutionError, InputError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions
from tracemark.support.arrays import Array
from tracemark.support.differences import Tolerance, error_of, worst_element

_LOCAL_SHARE = 0.1
"""The part of the limit on an output that one op must use up to be blamed, as in the tolerances of `compare`."""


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
        def cause(change: Change) -> Cause:
            return self.lineages[change.entrypoint].interface_cause(change) if change.entrypoint else (), str(change)

        causes = list(map(cause, self.signature_changes))
        return GateCheck("signature", not causes, counted(len(causes), "change"), None, by_line(causes, self.sources))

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
        shown, bound = told_apart(error, limit)
        summary = f"{worst} has an error of {shown} (limit {bound}): {element}{others}{left_out}"
        lineage, local = self.lineages[new.route.signature.name], replace(tolerance, limit=limit * _LOCAL_SHARE)
        causes = lineage.drift_causes(drifted, self._comparison(old, new, limit), partial(agreeing, old, new, local))
        change = error if math.isfinite(error) else None
        return GateCheck("outputs", False, summary, change, by_line(causes, self.sources))

    def _size(self, limit: float) -> GateCheck:
        before, after = total_bytes(self.old), total_bytes(self.new)
        change = after / before - 1
        summary = f"{byte_size(before)} -> {byte_size(after)}, {_growth(change, limit)}"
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
        summary = f"{_milliseconds(before)} -> {_milliseconds(after)} a call, {_growth(change, limit)}"
        if not result.is_slower:
            doubt = ", but the times vary too much to be sure of that" * (change > limit)
            return GateCheck("time", True, summary + doubt, change)
        (old_times, old_groups), (new_times, new_groups) = old.times(before), new.times(after)
        if old_groups != new_groups:
            summary += f"; the batch runs as {counted(new_groups, 'group')} of rows, where it ran as {old_groups}"
        causes = grown_lines(old_times, new_times, self.lineages.values(), _milliseconds)
        return GateCheck("time", False, summary, change, by_line(causes, self.sources))

    @cached_property
    def _first_calls(self) -> tuple[Job, Job, dict[str, Array], dict[str, Array], dict[str, Array]]:
        """Both jobs, with the outputs of two calls of the old one and of one call of the new."""
        old = Job.of(self.old, self.entrypoint, self.inputs, self.options)
        call = old.load()
        expected, again = call(), call()
        del call
        name = None if len(self.old.routes) == len(self.new.routes) == 1 else old.route.signature.name
        try:
            new = Job.of(self.new, name, self.inputs, self.options)
            return old, new, expected, again, new.load()()
        except (InputError, UsageError, ExecutionError) as error:
            raise _CannotRun(error) from error

    def _comparison(self, old: Job, new: Job, limit: float) -> Comparison | None:
        """Compare op by op, unless the two have too little in common for that."""
        with suppress(UsageError, InputError, ExecutionError):
            reference = ArtifactReference(old.artifact, old.route.signature, ((), old.arrays), self.options.threads)
            return check_against(reference, new.probe(), Limits(limit * _LOCAL_SHARE, limit, 0.0), self.sources)
        return None


def _growth(change: float, limit: float) -> str:
    shown, bound = told_apart(change, limit, "+.1%")
    return f"{shown} (limit {bound})"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f} ms"
