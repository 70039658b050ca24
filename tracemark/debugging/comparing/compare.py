"""Compares an artifact, op by op, with the model it came from or with another artifact."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tracemark.debugging.comparing.artifact_reference import ArtifactReference
from tracemark.debugging.comparing.checking import check_against
from tracemark.debugging.comparing.comparison import Comparison
from tracemark.debugging.comparing.float_caches import WithFloatCaches
from tracemark.debugging.comparing.on_engine import EngineSubject
from tracemark.debugging.comparing.reference import Limits, Reference
from tracemark.debugging.cutting.bench import open_bench
from tracemark.debugging.engines.engine import Engine
from tracemark.debugging.feeding import Inputs, as_arguments, bind_inputs
from tracemark.debugging.identity import artifact_digest
from tracemark.debugging.probing.probe import Probe
from tracemark.debugging.probing.subject import Subject
from tracemark.debugging.reading import read_artifact, with_graphs
from tracemark.debugging.sources import Sources
from tracemark.errors import UsageError
from tracemark.formats.bundle.manifest import HUB
from tracemark.runtime.states import initial_states
from tracemark.signatures.int8_caches import Int8Caches
from tracemark.support.arrays import Array
from tracemark.support.dependencies import naming_missing_packages
from tracemark.support.files import PathLike, map_file


def compare(
    model: Any,
    artifact: PathLike,
    inputs: Inputs = (),
    *,
    entrypoint: str | None = None,
    weights: PathLike | Mapping[str, Any] | None = None,
    simulate: bool = False,
    tolerance: float | None = None,
    output_tolerance: float | None = None,
    atol: float = 0.0,
    symbols: PathLike | None = None,
    model_symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
    threads: int | None = None,
    trust_code: bool = False,
    engine: PathLike | None = None,
    timeout: float | None = None,
) -> Comparison:
    """Run a model and an artifact on the same inputs, and find the first op of the artifact that makes an error.

    `model` is a module, an `ExportedProgram`, a `Converter`, a `.pt2` file, a `module:function` factory or another
    artifact. `inputs` are tensors or arrays, in a tuple or a dict, or the path of an `.npz` or `.npy` file. `weights`
    are those that were given to `convert`, if any. Nothing that is passed in is changed. With `simulate`, the model is
    converted again as the artifact was, and that is run in its place, with each op in its true precision.

    `engine` runs the artifact in another process, on `"onnxruntime"`, `"openvino"`, `"opencv"`, `"tensorrt"` or a
    driver of your own. A device may follow, as in `"onnxruntime:cuda"`. It has `timeout` seconds to build or to run.

    `tolerance` bounds the relative error that one op makes, and `output_tolerance` that of an output. By default, each
    follows the precision. Differences up to `atol` do not count.

    `entrypoint` names the entry point, if there are several. `symbols` and `model_symbols` are the symbol files of
    `artifact` and `model`, if they are stripped. `source_roots` are more folders to search for source files. `threads`
    limits the threads that one op may use. `trust_code` lets a `.pt2` file run the code that it names.
    """
    limits = Limits(tolerance, output_tolerance, atol)
    if engine is None and timeout is not None:
        raise UsageError("a timeout is only for another engine (--engine)")
    if engine is not None and simulate:
        raise UsageError("a simulation takes the place of an engine, so choose one of the two")
    other_engine = None if engine is None else Engine(engine, threads, timeout)
    stored = read_artifact(artifact, symbols)
    stored = stored if simulate else with_graphs(stored, entrypoint)
    route, sources = stored.route(entrypoint), Sources(stored.table, source_roots)
    stored.records()  # refuses a stripped artifact before a model is loaded
    arguments, initial = as_arguments(inputs), initial_states(stored)
    caches = Int8Caches(route.signature, initial)
    signature = caches.signature

    def arrays_for(reference: Reference) -> Mapping[str, Array]:
        return bind_inputs(signature, reference.arguments, {**reference.states, **caches.floats(initial)})

    def check(reference: Reference, subject: Subject) -> Comparison:
        return replace(check_against(reference, subject, limits, sources), artifact_digest=artifact_digest(stored))

    def check_artifact(reference: Reference) -> Comparison:
        arrays = arrays_for(reference)
        if other_engine is None:
            return check(reference, WithFloatCaches(partial(Probe, stored, route, threads=threads), caches, arrays))
        with open_bench(other_engine) as bench:
            shown = WithFloatCaches(partial(EngineSubject, stored, route, bench=bench), caches, arrays)
            return shown.subject.concluded(check(reference, shown), limits, sources)

    if isinstance(model, str | os.PathLike) and _is_artifact(Path(model)):
        if weights is not None or simulate:
            raise UsageError(f"{os.fspath(model)} is an artifact; giving weights and simulating need the model itself")
        return check_artifact(ArtifactReference(read_artifact(model, model_symbols), signature, arguments, threads))

    # Comparing two artifacts must not need torch.
    with naming_missing_packages():
        from tracemark.debugging.comparing.eager_reference import EagerReference
        from tracemark.debugging.comparing.models import resolve_model
        from tracemark.debugging.comparing.simulated import SimulatedSubject
        from tracemark.model_loading import load_hub_model

    if stored.format == HUB and isinstance(model, str):
        model = load_hub_model(model, weights).converter
    resolved = resolve_model(model, weights, signature, arguments, trust_code)
    eager = EagerReference(resolved)
    if simulate:
        in_floats = replace(route, signature=signature)
        return check(eager, SimulatedSubject(resolved.convert, stored, in_floats, arrays_for(eager)))
    return check_artifact(eager)


def _is_artifact(path: Path) -> bool:
    """A saved program is a zip archive, and a factory is no file at all."""
    if path.suffix in (".pt2", ".tmk", ".onnx"):
        return path.suffix != ".pt2"
    return os.path.isdir(path) or (os.path.isfile(path) and bytes(map_file(path)[:2]) != b"PK")
