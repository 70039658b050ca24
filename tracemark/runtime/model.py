"""A loaded artifact."""

import asyncio
from collections.abc import Coroutine, Generator, Sequence
from functools import partial
from typing import Any, Self

import onnxruntime as ort

from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.files import PathLike
from tracemark.formats.opening import open_artifact
from tracemark.runtime.executor import EngineOptions, Executor, Provider
from tracemark.runtime.pipeline import Pipeline
from tracemark.runtime.session import Interface, Session, initial_value


class Model(Session):
    """Get one from `Model.load` or `Model.open`. It is also its own first session."""

    def __init__(self, artifact: Artifact, options: EngineOptions) -> None:
        self._debug_table = artifact.debug_table
        executors = {name: Executor(artifact, name, options, _settings(artifact)) for name in artifact.parts}
        self._pipelines = {route.signature.name: Pipeline(artifact, route, executors) for route in artifact.routes}
        initial = {state.spec.name: initial_value(state) for state in artifact.states}
        interfaces = {route.signature.name: Interface.of(route.signature, initial) for route in artifact.routes}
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
    ) -> Self:
        """Load an artifact, blocking until it is ready. `providers` are ONNX Runtime's; the default is the CPU.

        To `verify` is to read every byte. By default a bundle is verified, and a file only against a given `digest`.
        """
        options = EngineOptions(threads, providers)
        return cls(open_artifact(path, verify=verify, digest=digest), options)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        threads: int | None = None,
        providers: Sequence[Provider] | None = None,
        verify: bool | None = None,
        digest: str | None = None,
    ) -> "_Loading":
        """`open` on a worker thread. Await it, or use it in `async with`."""
        opening = partial(cls.open, path, threads=threads, providers=providers, verify=verify, digest=digest)
        return _Loading(asyncio.to_thread(opening))

    @property
    def debug_infos(self) -> bytes:
        """For `tracemark.debugging.parse_debug_infos`."""
        return self._debug_table

    @property
    def providers(self) -> list[str]:
        """The ONNX Runtime providers in use, in order of preference."""
        return self._pipeline(self.entrypoint_names[0]).providers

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
