"""Loads an artifact, with an executor for each of its parts."""

import multiprocessing
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import onnxruntime as ort

from tracemark.errors import ArtifactError, TracemarkError, UsageError, warn
from tracemark.formats.artifact import Artifact
from tracemark.formats.debug_table import table_bytes
from tracemark.formats.onnx.widening import without_bfloat16_arithmetic
from tracemark.formats.opening import content_digest, open_artifact
from tracemark.formats.providers import CPU, CUDA
from tracemark.runtime.files import Files
from tracemark.runtime.inputs import Interface
from tracemark.runtime.onnxruntime.executor import EngineOptions, Executor, Provider, yield_cores
from tracemark.runtime.onnxruntime.placement import own_providers, record_placement, warn_of_heavy_ops, with_full_names
from tracemark.runtime.onnxruntime.weight_mapping import safe_from_writers, weights_left_mapped
from tracemark.runtime.pickling import LoadedModels, Reference
from tracemark.runtime.pipeline import PartRunner, Pipeline
from tracemark.runtime.session import Session
from tracemark.runtime.states import as_array, initial_states
from tracemark.runtime.tensorrt.executor import EngineExecutor, EngineUnavailable
from tracemark.runtime.text.companions import Companions
from tracemark.runtime.workers import Loading, close_on_worker
from tracemark.support.arrays import Array
from tracemark.support.files import PathLike
from tracemark.support.mapped_files import loading


class Model(Session):
    """A saved model that is loaded and ready to run. Get one from `Model.open` or `Model.load`.

    A model is also a `Session`, with its own copy of the state. Any number of threads and tasks can call it. Use it in
    `with` or `async with`, or call `close`, to release it.

    A model can be pickled, to send it to another process. The pickle holds its path, a digest, the options that it was
    opened with and its state. Each process loads the file once, and refuses it if it has changed.
    """

    _reference: Reference

    def __init__(self, artifact: Artifact, options: EngineOptions) -> None:
        self._debug_table = artifact.stored_table
        executors = _executors(artifact, options)
        self._pipelines = {route.signature.name: Pipeline(artifact, route, executors) for route in artifact.routes}
        initial = initial_states(artifact)
        has_engines = any(part.engine for part in artifact.parts.values())
        interfaces = {one.signature.name: Interface.of(one.signature, initial, has_engines) for one in artifact.routes}
        super().__init__(interfaces, partial(_open_pipeline, self._pipelines), initial, Companions(Files(artifact)))

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        threads: int | None = None,
        providers: Sequence[Provider] | None = None,
        verify: bool | None = None,
        digest: str | None = None,
        onnx_fallback: bool = False,
        low_memory: bool = False,
    ) -> Self:
        """Load an asset, a bundle, a folder of engines or a Tracemark ONNX file, and block until it is ready.

        `threads` is the number of threads that ONNX Runtime may use for an operator. `providers` are its execution
        providers, by its own names or by short ones such as `"cuda"`. The default is the one that an asset was saved
        for, and otherwise the CPU. One that cannot start is an error, and heavy ops that it lacks get a warning.

        Checksums are checked while the model loads, unless `verify` is `False`. `verify=True` does all that
        `tracemark.bundles.verify` does, and so does passing the SHA-256 `digest` that the publisher gave.

        With `onnx_fallback`, an asset whose TensorRT engines cannot run here runs the ONNX that it was saved with. With
        `low_memory`, the weights are never copied, so processes share them, and calls are slower.
        """
        options = {"threads": threads, "providers": with_full_names(providers), "verify": verify, "digest": digest}
        return cls._open(path, None, options | {"onnx_fallback": onnx_fallback, "low_memory": low_memory})

    @classmethod
    def _open(cls, path: PathLike, pickled_digest: str | None, options: dict[str, Any]) -> Self:
        engine = EngineOptions(options["threads"], options["providers"], options["low_memory"])
        with loading():
            artifact = open_artifact(path, verify=options["verify"], digest=options["digest"])
            reference = Reference(str(Path(path).absolute()), content_digest(path, artifact), options)
            if pickled_digest not in (None, reference.digest):
                raise ArtifactError(
                    f"{reference.path} is not the model that was pickled: it has changed since that was opened, so its "
                    "digest differs. Open it again, or keep each version under a path of its own"
                )
            model = cls._with_fallback(artifact, engine, options["onnx_fallback"])
        model._reference = reference
        return model

    @classmethod
    def _with_fallback(cls, artifact: Artifact, options: EngineOptions, onnx_fallback: bool) -> Self:
        """Load an artifact, or with `onnx_fallback` its ONNX if its engines cannot run here."""
        try:
            return cls._of(artifact, options)
        except EngineUnavailable as error:
            if artifact.onnx_fallback is None:
                raise ArtifactError(f"{error}; it has no ONNX fallback" if onnx_fallback else str(error)) from error
            if not onnx_fallback:
                advice = "load it with onnx_fallback=True (--onnx-fallback) to run its ONNX instead"
                raise ArtifactError(f"{error}; {advice}") from error
            warn(f"{error}; it runs on ONNX Runtime instead")
        return cls._of(artifact.onnx_fallback(), options)

    @classmethod
    def _of(cls, artifact: Artifact, options: EngineOptions) -> Self:
        """Load an artifact on the providers that the options name, or without any on the one that it was saved for."""
        if options.providers or not artifact.provider:
            return cls(artifact, options)
        saved = f"{artifact.path} was saved for the provider {artifact.provider!r}"
        advice = 'To run the model on the CPU, pass providers=["cpu"] (--provider cpu)'
        try:
            options = replace(options, providers=own_providers(artifact))
        except UsageError as error:
            raise ArtifactError(f"{saved}, but {error}. {advice}") from error
        try:
            return cls(artifact, options)
        except UsageError as error:
            raise ArtifactError(
                f"{saved}, which is installed but cannot start here. Check its device and driver, and that its "
                f"libraries, such as CUDA and cuDNN, have the versions that this ONNX Runtime needs. {advice}"
            ) from error

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        threads: int | None = None,
        providers: Sequence[Provider] | None = None,
        verify: bool | None = None,
        digest: str | None = None,
        onnx_fallback: bool = False,
        low_memory: bool = False,
    ) -> Loading[Self]:
        """Do what `open` does, on a worker thread. Await the result or use it in `async with`. Cancel it to stop."""
        opening = partial(cls.open, path, threads=threads, providers=providers, verify=verify, digest=digest)
        return Loading(partial(opening, onnx_fallback=onnx_fallback, low_memory=low_memory))

    @property
    def debug_infos(self) -> bytes:
        """The encoded debug records, which `tracemark.debugging.parse_debug_infos` reads."""
        return table_bytes(self._debug_table)

    @property
    def files(self) -> dict[str, Path]:
        """The paths of the files and folders that were saved with the model, such as its tokenizer, by role.

        Those of an asset are copies in a temporary folder, which lasts until the process ends.
        """
        return self._companions.files.paths()

    @property
    def providers(self) -> list[str]:
        """The ONNX Runtime providers in use, in order of preference, and the TensorRT library if engines run."""
        return list(dict.fromkeys(one for name in self.entrypoint_names for one in self._pipeline(name).providers))

    def new_session(self) -> Session:
        """Return a session that starts from the initial state, and shares this model's loaded weights."""
        return self._blank()

    def _session_for_text(self) -> Session:
        return self._blank()

    def __reduce__(self) -> tuple[Any, ...]:
        self._pipeline(self.entrypoint_names[0])  # Refuses a closed model.
        with self._lock:
            state = {name: as_array(one) for name, one in self._state.items() if one is not self._initial[name]}
        return _unpickled, (self._reference, state)

    def _twin(self, state: Mapping[str, Array]) -> Self:
        """Return a model that shares the loaded parts, but has this state and can be closed by itself."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pipelines=dict(self._pipelines))
        pipeline = partial(_open_pipeline, twin._pipelines)
        Session.__init__(twin, self._interfaces, pipeline, self._initial, self._companions)
        twin._state.update(state)
        return twin

    def close(self) -> None:
        """Release the engine and the file. Calls that have already started still finish."""
        self._pipelines.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await close_on_worker(self)


class _Unloadable(Model):
    """Stands for a pickled model that could not be loaded, and raises that error when it is used."""

    def __init__(self, error: TracemarkError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error

    def __getitem__(self, name: str) -> Any:
        return self  # A pickled entry point asks for this while it is unpickled.


_UNPICKLED = LoadedModels(lambda reference: Model._open(reference.path, reference.digest, reference.options))


def _unpickled(reference: Reference, state: Mapping[str, Array]) -> Model:
    try:
        return _UNPICKLED.get(reference)._twin(state)
    except TracemarkError as error:
        # A worker of a pool dies if it cannot unpickle a task, and the pool then waits for that task for ever.
        if multiprocessing.parent_process():
            return _Unloadable(error)
        raise


def _executors(artifact: Artifact, options: EngineOptions) -> dict[str, PartRunner]:
    """Load every part. Engines come first, so that a machine which cannot run them finds that out at once."""
    parts = artifact.parts.items()
    executors: dict[str, PartRunner] = {
        name: EngineExecutor(artifact, name, part.engine) for name, part in parts if part.engine
    }
    on_cuda = CUDA in options.provider_names
    graphs = {name: without_bfloat16_arithmetic(part.graph(), on_cuda) for name, part in parts if not part.engine}
    if not options.low_memory:
        graphs = {name: safe_from_writers(graph) for name, graph in graphs.items()}
    device = next((one for one in options.provider_names[:1] if one != CPU), None)
    # A device gets a copy for each part in any case.
    mapped = {} if device and not options.low_memory else weights_left_mapped(artifact, graphs, options.low_memory)
    sessions = {}
    for name, graph in graphs.items():
        settings = ort.SessionOptions()
        if device:
            record_placement(settings)
        if len(parts) > 1:
            is_alone = any([step.part for step in route.steps] == [name] for route in artifact.routes)
            yield_cores(settings, repeats=is_alone and graph.has_caches_in_place)
        executor = Executor(artifact, name, options, settings, graph, mapped.get(name, ()))
        executors[name], sessions[name] = executor, executor.session
    if device:
        warn_of_heavy_ops(artifact, device, sessions)
    return executors


def _open_pipeline(pipelines: dict[str, Pipeline], name: str) -> Pipeline:
    if (pipeline := pipelines.get(name)) is None:
        raise UsageError("the model has been closed")
    return pipeline
