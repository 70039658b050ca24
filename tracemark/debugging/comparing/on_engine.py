"""Makes an artifact on another engine the subject of a comparison.

The engine runs each part twice: as it is, and *observed*, with the results of its ops as further outputs. Observing a
tensor can prevent the fusion that is at fault. So if only the first run is wrong, the graph is bisected.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tracemark.debugging.attribution import fx_values, main_origin, with_labels
from tracemark.debugging.comparing.comparison import Comparison, OpCheck, Verdict, is_engines_fault
from tracemark.debugging.comparing.reference import Limits
from tracemark.debugging.cutting.bench import Bench
from tracemark.debugging.cutting.faults import Deviation, Failing, Finding, Mismatch
from tracemark.debugging.cutting.graph import Graph, Source, array_of, read_graphs
from tracemark.debugging.cutting.recording import Recording, follow, replay
from tracemark.debugging.cutting.search import narrow
from tracemark.debugging.engines.engine import Failure
from tracemark.debugging.probing.subject import Execution
from tracemark.debugging.sources import Sources
from tracemark.debugging.text import counted, render_origin, tally
from tracemark.debuginfo.records import OperationRecord
from tracemark.errors import ExecutionError
from tracemark.formats.artifact import Artifact
from tracemark.signatures.signature import Route
from tracemark.support.arrays import Array

_MOST_NAMED = 5


class EngineSubject:
    def __init__(self, artifact: Artifact, route: Route, inputs: Mapping[str, Array], bench: Bench) -> None:
        self._bench = bench
        graphs = read_graphs(artifact, route)
        self._deployed = list(follow(graphs, inputs, self._deploy))
        self._notes = [f"the artifact ran on {bench.engine}"]
        self._observed = list(follow(graphs, inputs, self._observe))
        self.signature = route.signature
        self.table = artifact.table
        self.inputs = inputs
        self.operations: Sequence[OperationRecord] = [
            _with_observed_labels(op.record, one) for one in self._observed for op in one.graph.ops
        ]

    def executions(self) -> Iterator[Execution]:
        steps = replay(self._observed)
        return (replace(one, operation=op) for (*_, one), op in zip(steps, self.operations, strict=True))

    def outputs(self) -> Mapping[str, Array]:
        given = {one.graph.links[name]: value for one in self._deployed for name, value in one.values.items()}
        return {spec.name: array_of(given[spec.name]) for spec in self.signature.outputs}

    def concluded(self, result: Comparison, limits: Limits, sources: Sources) -> Comparison:
        """Return the comparison with notes on the engine, and the ops behind a difference that was not observed."""
        result = replace(result, notes=(*self._notes, *result.notes))
        if result.faults or not any(map(is_engines_fault, result.outputs)):
            return result
        if not (found := Mismatch(self._bench, limits).locate(self._observed)):
            return result
        check = self._as_check(narrow(self._bench, found), max(one.error for one in result.outputs))
        return replace(result, checks=(*result.checks, check), excerpt=tuple(render_origin(check.origin, sources)))

    def _deploy(self, graph: Graph) -> Recording:
        try:
            return self._bench.observe(graph)
        except Failure as failure:
            found = narrow(self._bench, Failing.of_engine(self._bench, graph, failure))
            places = _places(found.recording.graph)
            raise ExecutionError(
                f"{self._bench.engine} fails to {failure.stage} {places}: {found.sighting.text}"
            ) from failure

    def _observe(self, graph: Graph) -> Recording:
        labelled = (pair for op in graph.ops for pair in zip(op.results, fx_values(op.record), strict=False))
        tensors = [name for name, labels in labelled if labels and graph.is_portable(name)]
        # Another exporter's tensors cannot be paired with the model's, but they can be bisected against a plain run.
        if not tensors and not (recording := self._bench.record(graph)).failed:
            return recording
        with suppress(Failure):
            return self._bench.observe(graph, tensors)
        try:
            # An engine may be unable to give a tensor that it has folded into a constant.
            return self._bench.observe(graph, [name for name in tensors if graph.sources[name] is Source.INPUTS])
        except Failure as failure:
            problem = f"the engine fails when the tensors of {graph.part.name} are observed ({failure})"
        if (recording := self._bench.record(graph)).failed:
            raise ExecutionError(f"{problem}, and ONNX Runtime cannot run its ops either")
        self._notes.append(f"{problem}, so the single ops were checked on ONNX Runtime")
        return recording

    def _as_check(self, finding: Finding, accumulated: float) -> OpCheck:
        graph, seen = finding.recording.graph, finding.sighting
        assert isinstance(seen, Deviation)
        op = graph.makers[seen.tensor].record
        others = [one.record for one in graph.ops if one.record is not op]
        if not (origin := main_origin(op, seen.tensor)):
            raise ExecutionError(f"{self._bench.engine} is wrong at {op.name}, whose source the artifact does not give")
        details = [seen.text]
        if others:
            kinds = ", ".join(tally(one.record.kind for one in graph.ops))
            details.append(
                f"it is wrong only when the engine is given {counted(len(graph.ops), 'op')} together: {kinds}"
            )
        covers = tuple(dict.fromkeys(one for one in map(main_origin, others) if one and one != origin))
        errors = seen.error, accumulated, seen.tolerance.limit
        return OpCheck(graph.part.name, op.op_id, op.name, origin, Verdict.MAKES_ERROR, *errors, tuple(details), covers)


def _with_observed_labels(op: OperationRecord, recording: Recording) -> OperationRecord:
    held = zip(op.outputs, fx_values(op), strict=False)
    return with_labels(op, [labels if name in recording.values else [] for name, labels in held])


def _places(graph: Graph) -> str:
    places = [f"{op.record.kind} at {main_origin(op.record) or op.record.name}" for op in graph.ops]
    rest = len(places) - _MOST_NAMED
    return "; ".join(places[:_MOST_NAMED]) + f"; and {rest:,} more" * (rest > 0)
