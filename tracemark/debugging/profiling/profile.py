"""Finds where a model's time and memory go, by source line, module and kind of op."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.identity import artifact_digest
from tracemark.debugging.kernels.sessions import saved_kernels, saving_settings, scratch_folder
from tracemark.debugging.profiling import charging, recognition
from tracemark.debugging.profiling.charging import Average, Measurement
from tracemark.debugging.profiling.footprint import memory_of
from tracemark.debugging.profiling.kernel_events import end_to_end, read_layer_info, read_recording
from tracemark.debugging.profiling.perfetto import write_trace
from tracemark.debugging.profiling.timings import Profile, records_digest
from tracemark.debugging.reading import read_artifact, refuse_overwriting, with_graphs
from tracemark.debugging.sources import Sources, change_notes
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor
from tracemark.runtime.pipeline import Pipeline
from tracemark.signatures.signature import Route
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike, path_text

_NO_MEMORY = "there are no figures for memory, which need every kernel of the graph that ran, with its shapes"


@dataclass(frozen=True, slots=True)
class Timed:
    """What was measured, and how to sum up a kernel's times over the runs."""

    measurements: Sequence[Measurement]
    runs: int
    average: Average
    notes: Sequence[str] = ()
    route: Route | None = None
    """The entry point, if each run of the measurements is one whole call of it. Memory needs this for several parts."""
    groups: int = 1
    """How many times each run went through the route, for a batch that the runtime splits into groups of rows."""


def profile(
    artifact: PathLike,
    inputs: Inputs | None = None,
    *,
    recorded: PathLike | None = None,
    layer_info: PathLike | None = None,
    entrypoint: str | None = None,
    runs: int = 10,
    warmup: int = 2,
    threads: int | None = None,
    trace: PathLike | None = None,
    symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
) -> Profile:
    """Measure where an artifact's time and memory go, by source line, module and kind of op.

    Either time `runs` runs on `inputs`, or read the file `recorded`, a profile from ONNX Runtime or from
    `trtexec --exportProfile`. The first `warmup` runs do not count. `inputs` are tensors or arrays, in a tuple or a
    dict, or the path of an `.npz` or `.npy` file. `layer_info` is the file from `trtexec --exportLayerInfo`, and
    `trace` a file to write for Perfetto.

    `entrypoint` names the entry point, if there are several. `threads` limits the threads that one op may use.
    `symbols` is the symbol file of a stripped artifact. `source_roots` are more folders to search for source files.
    """
    if inputs is not None and recorded is not None:
        raise UsageError("give inputs to run on or a recorded profile, not both")
    if layer_info is not None and recorded is None:
        raise UsageError("layer information goes with a profile that trtexec recorded")
    if not isinstance(runs, int) or not isinstance(warmup, int) or runs < 1 or warmup < 0:
        raise UsageError(f"runs must be an int from 1 and warmup an int from 0, not {runs!r} and {warmup!r}")
    if trace is not None:
        refuse_overwriting(trace, artifact, inputs, recorded, layer_info, symbols)
    contents = read_artifact(artifact, symbols)
    contents = with_graphs(contents, entrypoint) if recorded is None else contents
    contents.records()  # A stripped artifact is refused before it is run.
    if recorded is None:
        options = EngineOptions(threads, None)
        timed = measure(contents, contents.route(entrypoint), () if inputs is None else inputs, options, runs, warmup)
    else:
        timed = _from_recording(contents, entrypoint, recorded, layer_info, warmup)
    if trace is not None:
        write_trace(trace, Path(contents.path).name, timed.measurements)
    return assemble(contents, timed, source_roots)


def assemble(artifact: Artifact, timed: Timed, source_roots: Sequence[PathLike] = ()) -> Profile:
    """Charge measurements to the lines and modules of the artifact that they were taken on."""
    records, sources = artifact.records(), Sources(artifact.table, source_roots)
    kernels = charging.kernel_times(timed.measurements, timed.average)
    lines = charging.line_times(kernels, records, sources)
    modules = charging.module_times(charging.origin_times(kernels, records))
    route = timed.route or _lone_route(artifact, timed.measurements)
    has_graph = any(kernel.graph for one in timed.measurements for kernel in one.kernels.values())
    memory = memory_of(artifact, route, timed.measurements, timed.groups, sources) if route and has_graph else None
    remarks = *timed.notes, _NO_MEMORY * bool(route and has_graph and not memory)
    notes = (*filter(None, remarks), *change_notes(sources))
    digest, name = artifact_digest(artifact), route.signature.name if route and route in artifact.routes else ""
    return Profile(timed.runs, kernels, lines, modules, records_digest(artifact), notes, digest, memory, name)


def _lone_route(artifact: Artifact, measurements: Sequence[Measurement]) -> Route | None:
    """Return the route of a part that was measured alone: the entry point that is just that part, or else its own."""
    if len(measurements) != 1:
        return None
    routes = (one for one in artifact.routes if [step.part for step in one.steps] == [measurements[0].part])
    return next(routes, Route.whole(artifact.parts[measurements[0].part].signature))


def measure(artifact: Artifact, route: Route, inputs: Inputs, options: EngineOptions, runs: int, warmup: int) -> Timed:
    """Time runs that all start from the same inputs and state. Their median drops what else the machine did."""
    arrays, steps = route_inputs(artifact, route, inputs), [step.part for step in route.steps]
    with scratch_folder() as scratch:
        folders = {part: scratch / str(index) for index, part in enumerate(dict.fromkeys(steps))}
        groups = _run_profiled(artifact, route, arrays, options, folders, warmup + runs)
        found = [read_session(artifact, part, at, warmup, steps.count(part) * groups) for part, at in folders.items()]
    kept = min((len(measurement.runs) for measurement in found), default=runs)
    found = [replace(one, input_shapes=_input_shapes(artifact, route, one.part, arrays)) for one in found]
    notes = [
        f"ONNX Runtime's profiler filled up after {kept} runs" * (kept < runs),
        f"the runtime splits this batch into {groups} groups of rows, and the memory is the largest's" * (groups > 1),
    ]
    return Timed(found, kept, median, notes, route, groups)


def input_groups(pipeline: Pipeline, arrays: Mapping[str, Array]) -> list[Mapping[str, Array]]:
    """Return the inputs of each run of the pipeline that the runtime makes of one call."""
    return [group.inputs for group in (pipeline.grouping.groups(arrays) if pipeline.grouping else ())] or [arrays]


def _input_shapes(artifact: Artifact, route: Route, part: str, arrays: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the entry point's inputs that a part takes, by the part's own names for them."""
    specs, steps = artifact.parts[part].signature.inputs, (step for step in route.steps if step.part == part)
    pairs = (pair for step in steps for pair in zip(specs, step.inputs, strict=True))
    return {spec.name: arrays[name].shape for spec, name in pairs if name in arrays}


def _run_profiled(
    artifact: Artifact,
    route: Route,
    arrays: dict[str, Array],
    options: EngineOptions,
    folders: dict[str, Path],
    times: int,
) -> int:
    """Run under the profiler as an app would, and return the number of groups in which the batch was run.

    Each session writes its profile when it is released, which is when this returns.
    """
    executors = {}
    for part, folder in folders.items():
        folder.mkdir()
        settings = saving_settings(folder)
        settings.enable_profiling, settings.profile_file_prefix = True, str(folder / "profile")
        executors[part] = Executor(artifact, part, options, settings)
    pipeline = Pipeline(artifact, route, executors)
    groups = input_groups(pipeline, arrays)
    for group in groups * times:
        pipeline.run(group, None)
    return len(groups)


def read_session(artifact: Artifact, part: str, folder: Path, warmup: int, repeats: int) -> Measurement:
    """Read a part's profile. Each run of the entry point runs the part `repeats` times, which count as one."""
    (path,) = folder.glob("profile*.json")
    own = read_recording(path).runs
    runs = [end_to_end(own[end - repeats : end]) for end in range((warmup + 1) * repeats, len(own) + 1, repeats)]
    if not runs:
        raise UsageError("ONNX Runtime's profiler filled up during the warm-up; ask for fewer warm-up runs")
    record, kernels = artifact.records()[part], saved_kernels(artifact, part, folder)
    return Measurement(part, runs, recognition.identify_kernels(record, runs, kernels, lambda kernel: True))


def _from_recording(
    artifact: Artifact, entrypoint: str | None, path: PathLike, layer_info: PathLike | None, warmup: int
) -> Timed:
    """Read a recorded profile. Runs in production differ in their sizes and branches, so the mean is their cost."""

    def accepted(found: recognition.Recognition) -> recognition.Recognition:
        if found.misfit:
            raise ArtifactError(f"{path_text(path)} is not a profile of {artifact.path}: {found.misfit}")
        return found

    recording = read_recording(path)
    is_part = entrypoint in artifact.parts
    parts = [entrypoint] if entrypoint and is_part else sorted({one.part for one in artifact.route(entrypoint).steps})
    route = None if is_part or len(artifact.route(entrypoint).steps) > 1 else artifact.route(entrypoint)
    if recording.averaged_runs:
        layers = read_layer_info(layer_info) if layer_info else {}
        if layers and not any(event.name in layers for event in recording.runs[0]):
            raise ArtifactError(f"{layer_info} is of another engine than {path_text(path)}: they share no layer")
        found = accepted(recognition.recognize_tensorrt(artifact, parts, recording, layers))
        return Timed([found.measurement], recording.averaged_runs, fmean, [found.note], route)
    if layer_info is not None:
        raise UsageError(f"{path_text(path)} is from ONNX Runtime, and layer information goes only with trtexec's")
    runs, notes = recording.runs[warmup:], []
    if not runs:
        runs = recording.runs[-1:]
        notes.append("the profile is too short to leave out the warm-up, so only its last run is counted")
    if not any(runs):
        raise ArtifactError(f"{path_text(path)} records no kernel")
    found = accepted(recognition.recognize_onnxruntime(artifact, parts, runs, recording.shapes))
    if others := sorted(recording.providers - {"CPUExecutionProvider"}):
        notes.append(f"the times of kernels on {', '.join(others)} are those that the host waited")
    return Timed([found.measurement], len(runs), fmean, [found.note, *notes], route)
