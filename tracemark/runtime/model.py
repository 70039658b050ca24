"""A loaded asset."""

import asyncio
from collections.abc import Coroutine, Generator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from tracemark.errors import UsageError
from tracemark.formats.asset import Asset, open_asset
from tracemark.formats.files import PathLike
from tracemark.runtime.executor import EngineOptions, Executor, Provider
from tracemark.runtime.inputs import numpy_dtype
from tracemark.runtime.session import Interface, Session


class Model(Session):
    """Get one from `Model.load` or `Model.open`. It is also its own first session."""

    def __init__(self, asset: Asset, options: EngineOptions) -> None:
        self._debug_table = asset.debug_table()
        entry_points = asset.index.entry_points
        self._executors = {one.name: Executor(asset, one.name, graph, options) for one, graph in entry_points}
        initial = {
            spec.name: np.frombuffer(bytes(asset.read(segment)), numpy_dtype(spec.dtype)).reshape(
                [int(size) for size in spec.shape]
            )
            for spec, segment in asset.index.states
        }
        interfaces = {signature.name: Interface.of(signature, initial) for signature, _ in entry_points}
        super().__init__(interfaces, partial(_open_executor, self._executors), initial)

    @classmethod
    def open(cls, path: PathLike, *, threads: int | None = None, providers: Sequence[Provider] | None = None) -> Self:
        """Load an asset, blocking until it is ready. `providers` are ONNX Runtime's; the default is the CPU."""
        options = EngineOptions(threads, providers)
        return cls(open_asset(path), options)

    @classmethod
    def load(
        cls, path: PathLike, *, threads: int | None = None, providers: Sequence[Provider] | None = None
    ) -> "_Loading":
        """`open` on a worker thread. Await it, or use it in `async with`."""
        return _Loading(asyncio.to_thread(cls.open, path, threads=threads, providers=providers))

    @property
    def debug_infos(self) -> bytes:
        """For `tracemark.debugging.parse_debug_infos`."""
        return self._debug_table

    @property
    def providers(self) -> list[str]:
        """The ONNX Runtime providers in use, in order of preference."""
        return self._executor(self.entrypoint_names[0]).providers

    def new_session(self) -> Session:
        """Fresh state over the same loaded weights."""
        return Session(self._interfaces, self._executor, self._initial)

    def close(self) -> None:
        """Release the engine and the file. Calls that have already started still finish."""
        self._executors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)


def _open_executor(executors: dict[str, Executor], name: str) -> Executor:
    if (executor := executors.get(name)) is None:
        raise UsageError("the model has been closed")
    return executor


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
