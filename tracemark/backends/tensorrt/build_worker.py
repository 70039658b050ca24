"""Makes every call to TensorRT's builder, in the same way for tensorrt_rtx and for tensorrt 10 and 11.

The builder can crash on a valid graph, so this file runs as a script in a process of its own. It reads a `Request` as
JSON, prints one JSON event a line, and imports nothing from Tracemark.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

Report: TypeAlias = Callable[[str, Any], None]
"""A function that takes a kind of event ("stage", "progress", "warning", "error", "node" or "errno") and its value."""

_SMALLEST_PROGRESS = 0.01


@dataclass(frozen=True, slots=True)
class Request:
    """The inputs of one build. `model` and `plan` are the paths to read and to write."""

    library: str
    search_path: list[str]
    model: str
    plan: str
    network_name: str
    labels: dict[str, str]
    """What to add to the names of a node's layers, by the names of its outputs."""
    shapes: dict[str, Any]
    values: dict[str, Any]
    compute_capabilities: list[int]
    workspace: int | None
    tf32: bool


def build(trt: Any, request: Request, report: Report) -> None:
    """Build the requested model and write its plan, or report why not."""
    logger, monitor = _logger(trt, report), _monitor(trt, report)
    builder = trt.Builder(logger)
    config = builder.create_builder_config()
    _configure(trt, config, request)
    config.progress_monitor = monitor
    # Version 11 knows no other kind of network, and may drop the flag.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")

    report("stage", "parse")
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(Path(request.model).read_bytes(), request.model):
        for error in map(parser.get_error, range(parser.num_errors)):
            report("node", [error.node_name(), error.desc()])
        return
    network.name = request.network_name
    _label_layers(network, request.labels)

    report("stage", "build")
    if request.shapes or request.values:
        config.add_optimization_profile(_profile(builder, network, request))
    if (plan := builder.build_serialized_network(network, config)) is not None:
        try:
            Path(request.plan).write_bytes(plan)
        except OSError as error:
            report("errno", error.errno)
        else:
            report("stage", "done")


def _configure(trt: Any, config: Any, request: Request) -> None:
    (config.set_flag if request.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if hasattr(trt.BuilderFlag, "STRICT_NANS"):
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if request.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, request.workspace)
    if request.compute_capabilities:
        config.num_compute_capabilities = len(request.compute_capabilities)
    for index, capability in enumerate(request.compute_capabilities):
        if not config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{capability}"), index):
            raise ValueError(f"the compute capability {capability} was refused")


def _profile(builder: Any, network: Any, request: Request) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in request.shapes:
            profile.set_shape(tensor.name, *request.shapes[tensor.name])
        elif tensor.name in request.values and tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *([value] for value in request.values[tensor.name]))
    return profile


def _label_layers(network: Any, labels: dict[str, str]) -> None:
    """Add to each layer's name the label of the ONNX node that it came from."""
    # The parser names few of a node's layers after it. Each of the others feeds one of those, directly or not.
    by_tensor = dict(labels)
    for layer in map(network.get_layer, reversed(range(network.num_layers))):
        outputs = (layer.get_output(index).name for index in range(layer.num_outputs))
        if label := next((by_tensor[name] for name in outputs if name in by_tensor), None):
            layer.name, layer.metadata = layer.name + label, layer.metadata + label
            for operand in filter(None, map(layer.get_input, range(layer.num_inputs))):
                by_tensor.setdefault(operand.name, label)


def _logger(trt: Any, report: Report) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                report("warning" if severity == trt.ILogger.WARNING else "error", message)

    return Logger()


def _monitor(trt: Any, report: Report) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """A reporter of overall progress, in which each phase fills one step of its parent."""

        def __init__(self) -> None:
            super().__init__()
            self.phases: dict[str, tuple[float, float]] = {}  # where each starts, and the width of its steps
            self.position = self.reported = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            width = self.phases[parent][1] if parent in self.phases else 1.0
            self.phases[name] = self.position, width / max(steps, 1)

        def step_complete(self, name: str, step: int) -> bool:
            start, width = self.phases.get(name, (self.position, 0.0))
            self.position = min(start + (step + 1) * width, 1.0)
            if self.position >= self.reported + _SMALLEST_PROGRESS:
                report("progress", self.position - self.reported)
                self.reported = self.position
            return True

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

    return Monitor()


def _main() -> None:
    request = Request(**json.load(sys.stdin))
    sys.path[:] = request.search_path
    # TensorRT prints some things itself, which must stay out of the events.
    with os.fdopen(os.dup(1), "w", buffering=1) as events:
        os.dup2(2, 1)

        def report(kind: str, value: Any) -> None:
            events.write(json.dumps([kind, value]) + "\n")

        try:
            build(import_module(request.library), request, report)
        except Exception as error:  # the bindings raise TypeError, ValueError and RuntimeError alike
            report("error", str(error))


if __name__ == "__main__":
    _main()
