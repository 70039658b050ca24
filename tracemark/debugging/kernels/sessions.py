"""Gets from ONNX Runtime the graph that it really runs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from tracemark.debugging.kernels.matching import Kernel, match_kernels
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact
from tracemark.formats.onnx.graph import OnnxGraph
from tracemark.runtime.onnxruntime.executor import EngineOptions, start_session
from tracemark.support.files import writing

_GRAPH, _WEIGHTS = "optimized.onnx", "weights"
_LEVELS = ort.GraphOptimizationLevel


@dataclass(frozen=True, slots=True)
class Setup:
    """A way to start a session. Each fuses in its own way, and numbers the names it makes up differently."""

    description: str
    options: EngineOptions
    level: ort.GraphOptimizationLevel = _LEVELS.ORT_ENABLE_ALL


# The runtime turns optimisers off only for a provider that is given without options.
_UNTUNED = EngineOptions(1, [("CPUExecutionProvider", {})])
_RUNTIME = Setup("Tracemark's runtime", EngineOptions(1, None))
DEFAULT = Setup("a default session", _UNTUNED)
LOWER_LEVELS = (
    Setup("a session at the extended level", _UNTUNED, _LEVELS.ORT_ENABLE_EXTENDED),
    Setup("a session at the basic level", _UNTUNED, _LEVELS.ORT_ENABLE_BASIC),
    Setup("a session that does not optimise", _UNTUNED, _LEVELS.ORT_DISABLE_ALL),
)


def likely_setups(artifact: Artifact) -> tuple[Setup, ...]:
    return (_RUNTIME,) if artifact.format == "asset" else (DEFAULT, _RUNTIME)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with writing("a temporary folder"):
        made = tempfile.TemporaryDirectory(prefix="tracemark-", ignore_cleanup_errors=True)
    with made as folder:
        yield Path(folder)


def saving_settings(folder: Path) -> ort.SessionOptions:
    """Return settings for a session that leaves its optimised graph in the folder, for `saved_kernels`."""
    settings = ort.SessionOptions()
    settings.optimized_model_filepath = str(folder / _GRAPH)
    # Apart from the graph, the weights do not count towards protobuf's 2 GiB. Where links exist they take no disk.
    settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", _WEIGHTS)
    with suppress(OSError):
        (folder / _WEIGHTS).symlink_to(os.devnull)
    return settings


def saved_kernels(artifact: Artifact, part: str, folder: Path) -> list[Kernel]:
    original, optimized = OnnxGraph(artifact.parts[part].graph().model), OnnxGraph((folder / _GRAPH).read_bytes())
    return match_kernels(artifact.records()[part], original, optimized)


def load_kernels(artifact: Artifact, part: str, setup: Setup) -> list[Kernel]:
    """Start a session for a part, and return the kernels that it would run."""
    graph = artifact.parts[part].graph()
    with scratch_folder() as folder:
        settings = saving_settings(folder)
        settings.graph_optimization_level = setup.level
        settings.add_session_config_entry("session.disable_prepacking", "1")
        try:
            start_session(graph, setup.options, settings)
        except Exception as error:
            raise ArtifactError(f"ONNX Runtime cannot load {artifact.path}: {error}") from error
        return saved_kernels(artifact, part, folder)
