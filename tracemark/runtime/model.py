"""A loaded artifact."""

import asyncio
import warnings
from collections.abc import Coroutine, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import onnxruntime as ort

from tracemark.errors import ArtifactError, TracemarkWarning, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.files import PathLike
from tracemark.formats.opening import open_artifact
from tracemark.runtime.engine_executor import EngineExecutor, EngineUnavailable
from tracemark.runtime.executor import EngineOptions, Executor, Provider
from tracemark.runtime.pipeline import PartRunner, Pipeline
from tracemark.runtime.session import Interface, Session
from tracemark.runtime.states import initial_states


class Model(Session):
    """Get one from `Model.load` or `Model.open`. It is also its own first session."""

    def __init__(self, artifact: Artifact, options: EngineOptions) -> None:
        self._debug_table, self._files = artifact.debug_table, artifact.user_files
        executors = _executors(artifact, options)
        self._pipelines = {route.signature.name: Pipeline(artifact, route, executors) for route in artifact.routes}
        initial = initial_states(artifact)
        has_engines = any(part.engine for part in artifact.parts.values())
        interfaces = {one.signature.name: Interface.of(one.signature, initial, has_engines) for one in artifact.routes}
        super().__init__(interfaces, partial(_open_pipeline, self._pipelines), initial)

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
    ) -> Self:
        """Load an artifact, blocking until it is ready. `providers` are ONNX Runtime's; the default is the CPU.

        To `verify` is to read every byte. By default a bundle is verified, and a file only against a given `digest`.
        With `onnx_fallback`, an asset whose TensorRT engines cannot run here runs the ONNX that it was saved with.
        """
        options = EngineOptions(threads, providers)
        artifact = open_artifact(path, verify=verify, digest=digest)
        try:
            return cls(artifact, options)
        except EngineUnavailable as error:
            if artifact.onnx_fallback is None:
                raise ArtifactError(f"{error}; it has no ONNX fallback" if onnx_fallback else str(error)) from error
            if not onnx_fallback:
                raise ArtifactError(f"{error}; load it with onnx_fallback=True to run its ONNX instead") from error
            warnings.warn(f"{error}; it runs on ONNX Runtime instead", TracemarkWarning, stacklevel=2)
        return cls(artifact.onnx_fallback(), options)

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
    ) -> "_Loading":
        """`open` on a worker thread. Await it, or use it in `async with`."""
        opening = partial(cls.open, path, threads=threads, providers=providers, verify=verify, digest=digest)
        return _Loading(asyncio.to_thread(opening, onnx_fallback=onnx_fallback))

    @property
    def debug_infos(self) -> bytes:
        """For `tracemark.debugging.parse_debug_infos`."""
        return self._debug_table

    @property
    def files(self) -> dict[str, Path]:
        """The files and folders that a bundle was given, by role."""
        return dict(self._files)

    @property
    def providers(self) -> list[str]:
        """The ONNX Runtime providers in use, in order of preference, and the TensorRT library if engines run."""
        return list(dict.fromkeys(one for name in self.entrypoint_names for one in self._pipeline(name).providers))

    def new_session(self) -> Session:
        """Fresh state over the same loaded weights."""
        return Session(self._interfaces, self._pipeline, self._initial)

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
        await asyncio.to_thread(self.close)


def _executors(artifact: Artifact, options: EngineOptions) -> dict[str, PartRunner]:
    """The engines come first, so that a machine which cannot run them finds that out at once."""
    parts = artifact.parts.items()
    engines = {name: EngineExecutor(artifact, name, part.engine) for name, part in parts if part.engine}
    graphs = {name: Executor(artifact, name, options, _settings(artifact)) for name, part in parts if not part.engine}
    return {**engines, **graphs}


def _settings(artifact: Artifact) -> ort.SessionOptions:
    settings = ort.SessionOptions()
    if any(len(route.steps) > 1 for route in artifact.routes):
        # Each part has its own threads, which would go on spinning while the next part needs their cores.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def _open_pipeline(pipelines: dict[str, Pipeline], name: str) -> Pipeline:
    if (pipeline := pipelines.get(name)) is None:
        raise UsageError("the model has been closed")
    return pipeline


class _Loading(Coroutine[Any, Any, Model]):
    """A coroutine, so that it can be a task, that is an asynchronous context manager as well."""

    def __init__(self, loading: Coroutine[Any, Any, Model]) -> None:
        self._loading = loading

    def __await__(self) -> Generator[Any, None, Model]:
        return self._loading.__await__()

    def send(self, value: Any) -> Any:
        return self._loading.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._loading.throw(*exception)

    def close(self) -> None:
        self._loading.close()

    async def __aenter__(self) -> Model:
        self._model = await self
        return self._model

    async def __aexit__(self, *exception: object) -> None:
        await self._model.__aexit__(*exception)
