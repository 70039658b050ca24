"""Has a test for each kind of fault, which says whether a graph shows that fault and not just any."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracemark.debugging.comparing.reference import Limits
from tracemark.debugging.cutting.bench import Bench
from tracemark.debugging.cutting.graph import Graph, array_of, value_of
from tracemark.debugging.cutting.recording import Recording, replay
from tracemark.debugging.engines.engine import Failure, Stage
from tracemark.debugging.watching.harm import HarmTracker
from tracemark.debugging.watching.non_finite import Cause, NonFinite
from tracemark.support.arrays import Array
from tracemark.support.differences import Tolerance, error_of, is_integral, worst_element

_WORD = re.compile(r"\w+")
_LEAST_SHARE_OF_ERROR = 0.1


@dataclass(frozen=True, slots=True)
class Sighting:
    """How a fault showed in one graph."""

    text: str
    tensor: str = ""
    """The output that is wrong, unless the fault is a failure."""
    mark: Hashable = None
    """What must stay the same when the graph is given other values."""
    index: tuple[int, ...] = ()
    """The element of the output that is not finite, if that is the fault."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Deviation(Sighting):
    error: float
    tolerance: Tolerance


@dataclass(frozen=True, slots=True)
class Finding:
    fault: "Fault"
    recording: Recording
    sighting: Sighting


class Fault(ABC):
    @property
    def needs_running(self) -> bool:
        """Whether an op must run to show the fault. If not, the fault may lie in a branch that is not taken."""
        return True

    @abstractmethod
    def look(self, recording: Recording) -> Sighting | None:
        """Try a graph, or one that was cut from the graph in which the fault was located."""

    def locate(self, recordings: Sequence[Recording]) -> Finding | None:
        """Return the first of some graphs that run in turn to show the fault, with the test for the cuts of that."""
        return next((Finding(self, one, seen) for one in recordings if (seen := self.look(one))), None)

    def look_again(self, recording: Recording, earlier: Sighting) -> Sighting | None:
        """Try a graph that showed the fault, with other inputs and weights."""
        seen = self.look(recording)
        return seen if seen and (seen.tensor, seen.mark) == (earlier.tensor, earlier.mark) else None


@dataclass(frozen=True)
class Failing(Fault):
    """A failure of `attempt`. Another is the same if it comes at the same stage, ends alike and has no new words.

    It may have fewer words, since an engine can report several ops at once, or name the loop that an op is in.
    """

    attempt: Callable[[Graph], object]
    failure: Failure

    @staticmethod
    def of_engine(bench: Bench, graph: Graph, failure: Failure) -> Finding:
        """Return the finding for a graph on which the engine failed. After a failed build, no cut is run."""
        attempt = bench.build if failure.stage is Stage.BUILD else bench.run
        return Failing(attempt, failure).found_in(bench.record(graph))

    @property
    def needs_running(self) -> bool:
        return self.failure.stage is Stage.RUN

    def look(self, recording: Recording) -> Sighting | None:
        try:
            self.attempt(recording.graph)
        except Failure as failure:
            return Sighting(str(failure)) if self._is_same(failure, recording.graph) else None
        return None

    def found_in(self, recording: Recording) -> Finding:
        """Return the finding for the graph that gave this failure."""
        return Finding(self, recording, Sighting(str(self.failure)))

    def _is_same(self, failure: Failure, graph: Graph) -> bool:
        first = self.failure
        names = _words(" ".join(graph.sources))
        before, now = (_words(one.message) - names for one in (first, failure))
        is_alike = (failure.stage, failure.ending, bool(now)) == (first.stage, first.ending, bool(before))
        return is_alike and now <= before


@dataclass(frozen=True)
class NotFinite(Fault):
    """A NaN or an infinity that the graph makes, out of inputs that have none.

    If an op makes it when the ops run singly, that op's `tensor` must have it. Otherwise it is the engine's alone.
    """

    bench: Bench
    tensor: str = ""
    is_nan: bool = True

    def look(self, recording: Recording) -> Sighting | None:
        if self.tensor and self.tensor not in recording.graph.outputs:
            return None
        found = _outputs(self.bench.run, recording.graph)
        for name in [self.tensor] if self.tensor else recording.repeatable_outputs():
            if name in found and (bad := self._made(found[name], recording, name)).any():
                first = tuple(map(int, np.unravel_index(np.argmax(bad), bad.shape)))
                word = str(float(found[name][first])).replace("nan", "NaN")
                return Sighting(f"{name} has {word} at {list(first)}", name, word, first)
        return None

    def locate(self, recordings: Sequence[Recording]) -> Finding | None:
        if found := self._at_its_source(recordings):
            return found
        return Fault.locate(NotFinite(self.bench), list(map(_finite_part, recordings)))

    def _made(self, found: Array, recording: Recording, name: str) -> Array:
        if self.tensor:
            return np.isnan(found) if self.is_nan else np.isinf(found)
        expected = array_of(recording.values[name])
        return ~np.isfinite(found) & (np.isfinite(expected) if expected.shape == found.shape else False)

    def _at_its_source(self, recordings: Sequence[Recording]) -> Finding | None:
        if not (arising := first_harm(recordings)):
            return None
        source, recording = arising
        if source.cause in (Cause.INPUT, Cause.WEIGHT):
            return None
        graph = recording.graph
        tensor = source.tensor if source.tensor in graph.makers else source.operation.outputs[0]
        finite = _finite_part(recording)
        start = replace(finite, graph=graph.cut(graph.ancestors(tensor), finite.values, [tensor]))
        return Fault.locate(NotFinite(self.bench, tensor, math.isnan(source.value)), [start])


@dataclass(frozen=True)
class Mismatch(Fault):
    """An output of the engine that differs from the recorded one.

    Once it is located, it is that of one `output` of the `whole` graph. A difference in a cut then counts only if it
    makes that output wrong when the rest of the graph runs on from it. So the search passes over harmless ones.
    """

    bench: Bench
    limits: Limits
    whole: Recording | None = None
    output: str = ""

    def look(self, recording: Recording) -> Sighting | None:
        found = _outputs(self.bench.run, recording.graph)
        if self.whole is None:
            return _deviation(recording, found, recording.repeatable_outputs(), self.limits.of_run)
        if not (seen := _deviation(recording, found, recording.repeatable_outputs(), self.limits.of_op)):
            return None
        try:
            final = self._carried_on(self.whole, found)
        except Failure:
            return _deviation(recording, found, [seen.tensor], self.limits.of_run)
        return seen if _deviation(self.whole, final, [self.output], self.limits.of_run) else None

    def locate(self, recordings: Sequence[Recording]) -> Finding | None:
        if not (found := Fault.locate(Mismatch(self.bench, self.limits), recordings)):
            return None
        return replace(found, fault=replace(self, whole=found.recording, output=found.sighting.tensor))

    def look_again(self, recording: Recording, earlier: Sighting) -> Sighting | None:
        names = [name for name in recording.repeatable_outputs() if name == earlier.tensor]
        seen = _deviation(recording, _outputs(self.bench.run, recording.graph), names, self.limits.of_op)
        assert isinstance(earlier, Deviation)
        # Other values can make mere rounding exceed the tolerance.
        is_alike = seen and seen.mark == earlier.mark and seen.error >= min(earlier.error, 1) * _LEAST_SHARE_OF_ERROR
        return seen if is_alike else None

    def _carried_on(self, whole: Recording, found: Mapping[str, Array]) -> Mapping[str, Array]:
        """Return the output of the whole graph, given a cut's outputs in place of the recorded ones."""
        rest = whole.graph.descendants(found) & whole.graph.ancestors(self.output)
        if self.output in found or not rest:
            return found
        known = {**whole.values, **{name: value_of(array) for name, array in found.items()}}
        ops = [op for op in rest if found.keys().isdisjoint(op.results)]
        return self.bench.run_plainly(whole.graph.cut(ops, known))


def _outputs(run: Callable[[Graph], dict[str, Array]], graph: Graph) -> dict[str, Array]:
    """Return a graph's outputs, or none if it fails, which is another fault."""
    try:
        return run(graph)
    except Failure:
        return {}


def _words(text: str) -> set[str]:
    """Return the words of a message, without its numbers and numbered names."""
    return {word for word in _WORD.findall(text) if not any(map(str.isdigit, word))}


def _finite_part(recording: Recording) -> Recording:
    """Forget the tensors that are not finite. No cut is then fed one, but keeps the ops that make it."""
    made = {name: recording.values[name] for name in recording.graph.makers if name in recording.values}
    return replace(recording, values={name: one for name, one in made.items() if np.isfinite(array_of(one)).all()})


def first_harm(recordings: Sequence[Recording]) -> tuple[NonFinite, Recording] | None:
    """Return where the first harmful NaN or infinity arose, as `check_finite` would, and the graph that it is in."""
    tracker, owners = HarmTracker(), {}
    with np.errstate(all="ignore"):
        for recording, op, execution in replay(recordings):
            if op not in recording.failed and all(name in recording.values for name in op.results):
                tracker.see(execution)
                owners[id(op.record)] = recording
    return (tracker.harm.source, owners[id(tracker.harm.source.operation)]) if tracker.harm else None


def _deviation(
    recording: Recording, found: Mapping[str, Array], names: Iterable[str], limit: Callable[..., Tolerance]
) -> Deviation | None:
    """Return the first of the named outputs that is further from its recorded value than the precision allows."""
    precision = recording.precision()
    for name in filter(found.__contains__, names):
        expected = array_of(recording.values[name])
        tolerance = limit(precision, is_integral(expected))
        with np.errstate(all="ignore"):
            if (error := error_of(expected, found[name], tolerance)) > tolerance.limit:
                text = worst_element(expected, found[name], tolerance)
                return Deviation(text, name, math.isfinite(error), error=error, tolerance=tolerance)
    return None
