"""Cuts an artifact down to the fewest ops that show a fault."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from tracemark.debugging.comparing.reference import Limits
from tracemark.debugging.cutting.bench import Bench, open_bench
from tracemark.debugging.cutting.faults import Failing, Finding, Mismatch, NotFinite, first_harm
from tracemark.debugging.cutting.graph import Graph, Source, read_graphs
from tracemark.debugging.cutting.recording import Recording, follow
from tracemark.debugging.cutting.search import narrow
from tracemark.debugging.engines.engine import ONNX_RUNTIME, Engine, Failure, Stage
from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.reading import read_artifact, with_graphs
from tracemark.debugging.reducing.command import Command
from tracemark.debugging.reducing.folder import write_folder
from tracemark.debugging.reducing.random_values import with_random_values
from tracemark.debugging.reducing.reduction import Reduction, source_lines
from tracemark.debugging.sources import Sources
from tracemark.debugging.watching.non_finite import Cause
from tracemark.errors import ExecutionError, UsageError
from tracemark.formats.bundle.folder_writer import refuse_if_taken
from tracemark.formats.providers import short_name
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike, path_text

NAN, RUN, MISMATCH, BUILD, TEST = "nan", "run", "mismatch", "build", "test"
_CONTROLS = ("Identity", "Relu")
"""The ops on which a test must not fail. There are two, since the fault may be in one of them."""
_ABSENCES = {
    NAN: "makes no harmful NaN or infinity",
    RUN: "runs without failing",
    MISMATCH: "gives the same outputs as ONNX Runtime does with the ops run singly",
    BUILD: "builds without failing",
}


def reduce(
    artifact: PathLike,
    inputs: Inputs,
    output: PathLike,
    *,
    fault: str | None = None,
    engine: PathLike | None = None,
    test: str | Sequence[PathLike] | None = None,
    tolerance: float | None = None,
    atol: float = 0.0,
    timeout: float | None = None,
    entrypoint: str | None = None,
    symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
    threads: int | None = None,
) -> Reduction:
    """Cut an artifact down to the fewest ops that show a fault, and write a folder that reproduces it.

    `fault` is `"nan"`, `"run"` for a failed run, `"build"` for a failed build, or `"mismatch"` for outputs that differ
    from those of ONNX Runtime with the ops run singly. By default it is a failed run, or else a NaN. `engine` is as
    for `compare`, and by default ONNX Runtime. In place of both, `test` is a command of your own, which fails while
    the fault is there. It is given the paths of an ONNX file and an `.npz` file as two more arguments.

    `output` is the folder, which must be new or empty. It holds random weights and inputs wherever those show the fault
    too, and the result names the real ones that had to stay. If the fault does not show, `UsageError` is raised.

    `inputs` are tensors or arrays, in a tuple or a dict, or the path of an `.npz` or `.npy` file. `tolerance` bounds
    the relative error of a mismatch, and differences up to `atol` do not count. After `timeout` seconds, a build, a run
    or the test counts as hung. The other arguments are as for `compare`.
    """
    _check_options(fault, engine, test, has_limits=tolerance is not None or bool(atol))
    limits, command = Limits(tolerance, tolerance, atol), None if test is None else Command.parse(test, timeout)
    refuse_if_taken(output)
    stored = with_graphs(read_artifact(artifact, symbols), entrypoint)
    route, sources = stored.route(entrypoint), Sources(stored.table, source_roots)
    graphs, arrays = read_graphs(stored, route), route_inputs(stored, route, inputs)
    own_engine = f"{ONNX_RUNTIME}:{short_name(stored.provider)}" if stored.provider else ONNX_RUNTIME
    with open_bench(Engine(own_engine if engine is None else engine, threads, timeout)) as bench:
        subject = str(command or bench.engine)
        kind, finding = _Case(bench, graphs, arrays, limits).find(fault, command)
        if not finding:
            raise UsageError(f"there is nothing to reduce: {_absence(fault, command, subject, stored.path)}")
        finding, real = with_random_values(bench, narrow(bench, finding))
        graph = finding.recording.graph
        named = {
            source: [graph.part.hidden.get(one, one) for one in real if graph.sources[one] is source]
            for source in Source
        }
        result = Reduction(
            folder=path_text(output),
            fault=kind,
            engine=subject,
            symptom=finding.sighting.text,
            part=graph.part.name,
            operations=tuple(graph.operations),
            original_ops=sum(len(one.operations) for one in graphs),
            real_inputs=tuple(named[Source.INPUTS]),
            real_weights=(*named[Source.WEIGHTS], *(op.record.name for op in graph.ops if op.holds_weights)),
            excerpts=source_lines(graph.operations, sources),
        )
        write_folder(result, finding, command or bench.engine)
    return result


class _Case:
    """An entry point with its inputs, in which to look for each kind of fault."""

    def __init__(self, bench: Bench, graphs: Sequence[Graph], inputs: Mapping[str, Array], limits: Limits) -> None:
        self._bench, self._graphs, self._inputs, self._limits = bench, graphs, inputs, limits
        self._recorded = cache(lambda: list(follow(graphs, inputs, bench.record)))

    def find(self, kind: str | None, command: Command | None) -> tuple[str, Finding | None]:
        if command:
            return TEST, self._failed_test(command)
        if kind == BUILD:
            return BUILD, self._failure_of(self._bench.build)
        failed = self._failed_run()
        if failed and kind in (None, RUN):
            assert isinstance(failed.fault, Failing)
            return BUILD if failed.fault.failure.stage is Stage.BUILD else RUN, failed
        if kind == RUN:
            return RUN, None
        fault = Mismatch(self._bench, self._limits) if kind == MISMATCH else NotFinite(self._bench)
        if not (finding := fault.locate(self._recorded())):
            if failed:
                raise UsageError(f"the run fails, which is another fault (--fault run): {failed.sighting.text}")
            self._check_absence(is_of_nan=kind != MISMATCH)
        return kind or NAN, finding

    def _check_absence(self, is_of_nan: bool) -> None:
        """Raise if a fault was not found, and yet the model may have it."""
        if unrun := [op for one in self._recorded() for op in one.graph.ops if op in one.failed]:
            raise ExecutionError(f"ONNX Runtime cannot run {unrun[0].record.name}, so the right values are not known")
        if is_of_nan and (harm := first_harm(self._recorded())):
            source, _ = harm
            if source.cause in (Cause.INPUT, Cause.WEIGHT):
                where = f"{source.value} at {list(source.index)}, and it is read at {source.origin}"
                raise UsageError(f"no op is at fault: the {source.cause} {source.tensor!r} already has {where}")
            raise UsageError(
                f"`run --check-finite` finds a fault at {source.origin}, but the result of that op is finite on "
                f"{self._bench.engine}, so there is no NaN or infinity to pursue"
            )

    def _failed_test(self, command: Command) -> Finding | None:
        """Run the test, and raise if it fails whatever the model, since the search would then blame any op."""
        scratch = self._bench.folder
        if finding := self._failure_of(partial(command.run, scratch=scratch)):
            assert isinstance(finding.fault, Failing)
            controls = (partial(command.run_on_one_op, kind, scratch=scratch) for kind in _CONTROLS)
            if all(replace(finding.fault, attempt=control).look(finding.recording) for control in controls):
                raise UsageError(
                    f"no op is at fault, since {command} fails in the same way on a model of one "
                    f"{' or one '.join(_CONTROLS)}: {finding.sighting.text}"
                )
        return finding

    def _failure_of(self, attempt: Callable[[Graph], object]) -> Finding | None:
        for recording in self._recorded():
            try:
                attempt(recording.graph)
            except Failure as failure:
                return Failing(attempt, failure).found_in(recording)
        return None

    def _failed_run(self) -> Finding | None:
        """Run the parts on the engine, each on what the engine itself gave, as an app would."""
        tried: list[Graph] = []

        def run(graph: Graph) -> Recording:
            tried.append(graph)
            return self._bench.observe(graph)

        try:
            list(follow(self._graphs, self._inputs, run))
        except Failure as failure:
            return Failing.of_engine(self._bench, tried[-1], failure)
        return None


def _check_options(fault: object, engine: object, test: object, has_limits: bool) -> None:
    if fault not in (None, *_ABSENCES):
        raise UsageError(f"the fault {fault!r} is unknown; choose one of: {', '.join(_ABSENCES)}")
    if test is not None and (fault is not None or engine is not None):
        raise UsageError("a test decides for itself what the fault is, so it goes with neither a fault nor an engine")
    if has_limits and fault != MISMATCH:
        raise UsageError("a tolerance is only for a mismatch (--fault mismatch)")


def _absence(fault: str | None, command: Command | None, subject: str, path: str) -> str:
    if command:
        return f"{subject} passes on {path}, and a test must fail while the fault is there"
    if fault:
        return f"on {subject}, {path} {_ABSENCES[fault]}"
    return f"on {subject}, {path} {_ABSENCES[RUN]}, and {_ABSENCES[NAN]}. For a wrong result, try --fault mismatch"
