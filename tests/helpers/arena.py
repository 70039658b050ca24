"""Measures the memory of one call with the counters of ONNX Runtime's own allocator, the *arena*."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from tracemark.debugging.feeding import route_inputs
from tracemark.debugging.profiling.profile import input_groups
from tracemark.debugging.reading import read_artifact
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor
from tracemark.runtime.pipeline import Pipeline


@dataclass
class ArenaUse:
    after_kernels: list[tuple[str, int]]
    """The bytes that the call holds as each kernel ends, nested ones included."""
    highest: int
    """The most that it ever held, with the working space of kernels. Loading the model may have taken more."""

    @property
    def peak(self):
        return max(count for _, count in self.after_kernels)


def arena_use(path, inputs, *, keeps_buffers=False, threads=1):
    """Of an artifact with one part, or None if this ONNX Runtime's profiler does not record the counters.

    With `keeps_buffers`, as by default in a session, a dead tensor's memory is kept for a later one of the same shape.
    """
    artifact = read_artifact(path)
    route = artifact.route()
    (step,) = route.steps
    with tempfile.TemporaryDirectory() as folder:
        settings = ort.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = True, f"{folder}/arena"
        settings.enable_mem_pattern, settings.enable_mem_reuse = False, keeps_buffers
        executor = Executor(artifact, step.part, EngineOptions(threads, None), settings)
        pipeline = Pipeline(artifact, route, {step.part: executor})
        for group in input_groups(pipeline, route_inputs(artifact, route, inputs)):
            pipeline.run(group, None)
        events = [one for one in json.loads(Path(executor.session.end_profiling()).read_text()) if one["cat"] == "Node"]
    if "mem_bytes_requested_in_use" not in (first := min(events, key=lambda one: one["ts"])["args"]):
        return None
    before = int(first["mem_bytes_requested_in_use"]) - int(first["mem_requested_in_use_delta"])
    held = [(one["name"], int(one["args"]["mem_bytes_requested_in_use"]) - before) for one in events]
    rounded = int(first["mem_bytes_in_use"]) - int(first["mem_in_use_delta"])
    highest = int(events[-1]["args"]["mem_in_use_peak"]) - rounded
    return ArenaUse([(name.removesuffix("_kernel_time"), count) for name, count in held], highest)
