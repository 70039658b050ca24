"""Loads a model or runs a call on a worker thread, for an asyncio task that may be cancelled."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from tracemark.support.threads import LOAD_CANCELLATION, Cancellation, Cancelled

_Model = TypeVar("_Model", bound="_Closable")
_Result = TypeVar("_Result")


class _Closable(Protocol):
    def close(self) -> None: ...


class Loading(Coroutine[Any, Any, _Model], Generic[_Model]):
    """The coroutine that `Model.load` returns, which can also be used in `async with`."""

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


class Turns:
    """The queue in which tasks wait for one session's state, so that waiting takes no worker thread."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

    async def take(self, start: Callable[[], asyncio.Future[_Result]]) -> asyncio.Future[_Result]:
        """Wait for a turn and call `start`. The turn lasts until that work ends, even if the task stops waiting."""
        queue = self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        await queue.acquire()
        try:
            work = start()
        except BaseException:
            queue.release()
            raise
        work.add_done_callback(lambda _: queue.release())
        return work


async def on_worker(call: Callable[[Cancellation], _Result], turns: Turns | None) -> _Result:
    """Run a call on a worker thread. If it has committed when the task is cancelled, the next await is cancelled."""
    cancellation, task = Cancellation(), asyncio.current_task()
    if task and task.cancelling():
        await asyncio.sleep(0)  # A cancellation that the last call put off arrives here.

    def start() -> asyncio.Future[_Result]:
        work = asyncio.get_running_loop().run_in_executor(None, call, cancellation)
        # Nobody hears of a failure after a cancellation, and asyncio would log that.
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        return work

    work, requests = await turns.take(start) if turns else start(), 0
    try:
        while not work.done():
            try:
                await asyncio.wait([work])
            except asyncio.CancelledError:
                if cancellation.request():
                    raise
                requests = task.cancelling() if task else 0
        if task and requests:
            task.get_loop().call_soon(_cancel_again, task, requests)
        return work.result()
    finally:
        # A failure's traceback has this frame, and the cycle would keep a closed model's engine.
        del work


async def close_on_worker(model: _Closable) -> None:
    """Close a model on a worker thread, as freeing weights is slow. It closes even if the task is cancelled."""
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


def _cancel_again(task: asyncio.Task[Any], requests: int) -> None:
    """Deliver a postponed cancellation, unless it has been withdrawn, as it is on leaving an `asyncio.timeout`."""
    if task.cancelling() >= requests and task.cancel():
        task.uncancel()
