"""Runs an entry point under ONNX Runtime's profiler."""

from pathlib import Path

from tracemark.debugging.feeding import Inputs, route_inputs
from tracemark.debugging.kernels.sessions import saved_kernels, saving_settings, scratch_folder
from tracemark.debugging.profiling.charging import Measurement
from tracemark.debugging.profiling.kernel_events import read_recording
from tracemark.debugging.profiling.recognition import ran_kernels
from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.runtime.inputs import Array
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor
from tracemark.runtime.pipeline import Pipeline
from tracemark.signatures.signature import Route


def measure(
    artifact: Artifact, route: Route, inputs: Inputs, options: EngineOptions, runs: int, warmup: int
) -> list[Measurement]:
    """Every run starts from the same inputs and the initial state."""
    arrays = route_inputs(artifact, route, inputs)
    steps = [step.part for step in route.steps]
    with scratch_folder() as scratch:
        folders = {part: scratch / str(index) for index, part in enumerate(dict.fromkeys(steps))}
        _run(artifact, route, arrays, options, folders, warmup + runs)
        return [_read(artifact, part, folder, warmup * steps.count(part)) for part, folder in folders.items()]


def _run(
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


def _read(artifact: Artifact, part: str, folder: Path, warmup: int) -> Measurement:
    (path,) = folder.glob("profile*.json")
    if not (runs := read_recording(path).runs[warmup:]):
        raise UsageError("ONNX Runtime's profiler filled up during the warm-up; ask for fewer warm-up runs")
    kernels = ran_kernels(artifact.records()[part], runs, saved_kernels(artifact, part, folder), lambda kernel: True)
    return Measurement(part, runs, kernels)
