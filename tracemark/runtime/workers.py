"""Runs a call on a worker thread for a task that may be cancelled."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tracemark.formats.cancellation import Cancellation

_Result = TypeVar("_Result")


class Turns:
    """Where tasks queue for one session's state, so that waiting takes no worker thread."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

    async def take(self, start: Callable[[], asyncio.Future[_Result]]) -> asyncio.Future[_Result]:
        """The turn lasts as long as the work that `start` starts, even if the task stops waiting for that."""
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
    """A call that has committed when the task is cancelled returns, and the task's next await is cancelled instead."""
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


def _cancel_again(task: asyncio.Task[Any], requests: int) -> None:
    """Unless the request has been withdrawn, as it is on leaving an `asyncio.timeout`."""
    if task.cancelling() >= requests and task.cancel():
        task.uncancel()
