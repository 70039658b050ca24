"""Loads a model on a worker thread for a task that may be cancelled."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, Protocol, TypeVar

from tracemark.formats.cancellation import LOAD_CANCELLATION, Cancellation, Cancelled


class _Closable(Protocol):
    def close(self) -> None: ...


_Model = TypeVar("_Model", bound=_Closable)


class Loading(Coroutine[Any, Any, _Model], Generic[_Model]):
    """A coroutine, so that it can be a task, that is an asynchronous context manager as well."""

    def __init__(self, open_model: Callable[[], _Model]) -> None:
        self._loading = _load(open_model)

    def __await__(self) -> Generator[Any, None, _Model]:
        return self._loading.__await__()

    def send(self, value: Any) -> Any:
        return self._loading.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._loading.throw(*exception)

    def close(self) -> None:
        self._loading.close()

    async def __aenter__(self) -> _Model:
        self._model = await self
        return self._model

    async def __aexit__(self, *exception: object) -> None:
        await close_on_worker(self._model)


async def close_on_worker(model: _Closable) -> None:
    """Freeing large weights takes a while. It happens even if the task is cancelled meanwhile."""
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, model.close))


async def _load(open_model: Callable[[], _Model]) -> _Model:
    cancellation = Cancellation()
    loaded: list[_Model] = []

    def work() -> None:
        LOAD_CANCELLATION.set(cancellation)
        loaded.append(open_model())
        try:
            cancellation.commit()
        except Cancelled:
            loaded[0].close()

    try:
        await asyncio.to_thread(work)
    except asyncio.CancelledError:
        if not cancellation.request():
            loaded[0].close()
        raise
    return loaded[0]
