"""Finds where a model's time goes, by source line, module and kind of op."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.identity import artifact_digest
from tracemark.debugging.kernels.sessions import saved_kernels, saving_settings, scratch_folder
from tracemark.debugging.profiling.charging import (
    Average,
    Measurement,
    kernel_times,
    line_times,
    module_times,
    origin_times,
)
from tracemark.debugging.profiling.kernel_events import read_layer_info, read_recording
from tracemark.debugging.profiling.perfetto import write_trace
from tracemark.debugging.profiling.recognition import (
    Recognition,
    ran_kernels,
    recognize_onnxruntime,
    recognize_tensorrt,
)
from tracemark.debugging.profiling.timings import Profile, records_digest
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.sources import Sources, change_notes, refuse_overwriting
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor
from tracemark.runtime.pipeline import Pipeline
from tracemark.signatures.signature import Route
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike, path_text

# MERGED Runs an entry point under ONNX Runtime's profiler.


def measure(
    artifact: Artifact, route: Route, inputs: Inputs, options: EngineOptions, runs: int, warmup: int
) -> list[Measurement]:
    """Every run starts from the same inputs and the initial state."""
    arrays = route_inputs(artifact, route, inputs)
    steps = [step.part for step in route.steps]
    with scratch_folder() as scratch:
        folders = {part: scratch / str(index) for index, part in enumerate(dict.fromkeys(steps))}
        _run_profiled(artifact, route, arrays, options, folders, warmup + runs)
        return [_read_events(artifact, part, folder, warmup * steps.count(part)) for part, folder in folders.items()]


def _run_profiled(
    artifact: Artifact,
    route: Route,
    arrays: dict[str, Array],
    options: EngineOptions,
    folders: dict[str, Path],
    times: int,
) -> None:
    """A session writes its profile when it is released, which is when this returns."""
    executors = {}
    for part, folder in folders.items():
        folder.mkdir()
        settings = saving_settings(folder)
        settings.enable_profiling, settings.profile_file_prefix = True, str(folder / "profile")
        executors[part] = Executor(artifact, part, options, settings)
    pipeline = Pipeline(artifact, route, executors)
    for _ in range(times):
        pipeline.run(arrays, None)


def _read_events(artifact: Artifact, part: str, folder: Path, warmup: int) -> Measurement:
    (path,) = folder.glob("profile*.json")
    if not (runs := read_recording(path).runs[warmup:]):
        raise UsageError("ONNX Runtime's profiler filled up during the warm-up; ask for fewer warm-up runs")
    kernels = ran_kernels(artifact.records()[part], runs, saved_kernels(artifact, part, folder), lambda kernel: True)
    return Measurement(part, runs, kernels)


# MERGED Finds where a model's time goes, by source line, module and op kind.


@dataclass(frozen=True, slots=True)
class _Timed:
    measurements: Sequence[Measurement]
    runs: int
    average: Average
    notes: Sequence[str] = ()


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
    """Time `runs` runs on `inputs`, or read a profile `recorded` by ONNX Runtime or by trtexec.

    The first `warmup` runs never count. `layer_info` is trtexec's, and `trace` is a file to write for Perfetto.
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
    records, sources = contents.records(), Sources(contents.table, source_roots)
    if recorded is None:
        timed = _run(contents, entrypoint, () if inputs is None else inputs, EngineOptions(threads, None), runs, warmup)
    else:
        timed = _read(contents, entrypoint, recorded, layer_info, warmup)
    if trace is not None:
        write_trace(trace, Path(contents.path).name, timed.measurements)
    kernels = kernel_times(timed.measurements, timed.average)
    origins = origin_times(kernels, records)
    lines = line_times(origins, sources)
    notes, digest = (*filter(None, timed.notes), *change_notes(sources)), artifact_digest(contents)
    return Profile(timed.runs, kernels, lines, module_times(origins), records_digest(contents), notes, digest)


def _run(
    artifact: Artifact, entrypoint: str | None, inputs: Inputs, options: EngineOptions, runs: int, warmup: int
) -> _Timed:
    """The runs are alike, so the median drops whatever else the machine was doing."""
    measurements = measure(artifact, artifact.route(entrypoint), inputs, options, runs, warmup)
    kept = min((len(measurement.runs) for measurement in measurements), default=runs)
    return _Timed(measurements, kept, median, [f"ONNX Runtime's profiler filled up after {kept} runs" * (kept < runs)])


def _read(
    artifact: Artifact, entrypoint: str | None, path: PathLike, layer_info: PathLike | None, warmup: int
) -> _Timed:
    """Runs in production differ in their sizes and branches, so the mean is what they cost."""

    def accepted(found: Recognition) -> Recognition:
        if found.misfit:
            raise ArtifactError(f"{path_text(path)} is not a profile of {artifact.path}: {found.misfit}")
        return found

    recording = read_recording(path)
    is_part = entrypoint in artifact.parts
    parts = [entrypoint] if entrypoint and is_part else sorted({one.part for one in artifact.route(entrypoint).steps})
    if recording.averaged_runs:
        layers = read_layer_info(layer_info) if layer_info else {}
        if layers and not any(event.name in layers for event in recording.runs[0]):
            raise ArtifactError(f"{layer_info} is of another engine than {path_text(path)}: they share no layer")
        found = accepted(recognize_tensorrt(artifact, parts, recording, layers))
        return _Timed([found.measurement], recording.averaged_runs, fmean, [found.note])
    if layer_info is not None:
        raise UsageError(f"{path_text(path)} is from ONNX Runtime, and layer information goes only with trtexec's")
    runs, notes = recording.runs[warmup:], []
    if not runs:
        runs = recording.runs[-1:]
        notes.append("the profile is too short to leave out the warm-up, so only its last run is counted")
    if not any(runs):
        raise ArtifactError(f"{path_text(path)} records no kernel")
    found = accepted(recognize_onnxruntime(artifact, parts, runs, recording.shapes))
    if others := sorted(recording.providers - {"CPUExecutionProvider"}):
        notes.append(f"the times of kernels on {', '.join(others)} are those that the host waited")
    return _Timed([found.measurement], len(runs), fmean, [found.note, *notes])
