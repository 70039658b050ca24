"""Divides the time of a command among its steps, for `--timings`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Stopwatch:
    """Adds up the seconds of each step, without those of the steps inside it."""

    def __init__(self, start: float) -> None:
        self.seconds: dict[str, float] = {}
        self._step, self._since = "start up", start

    def switch(self, step: str) -> str:
        """Charge the time so far to the present step, begin another, and return the name of the one that ended."""
        ended, now = self._step, time.perf_counter()
        self.seconds[ended] = self.seconds.get(ended, 0.0) + now - self._since
        self._step, self._since = step, now
        return ended


_RUNNING: ContextVar[Stopwatch | None] = ContextVar("_RUNNING", default=None)


@contextmanager
def timing() -> Iterator[Stopwatch]:
    """Time the steps inside the block. The time outside any step is start-up, and so is the process's work before."""
    token = _RUNNING.set(stopwatch := Stopwatch(time.perf_counter() - time.process_time()))
    try:
        yield stopwatch
    finally:
        stopwatch.switch("")
        _RUNNING.reset(token)


@contextmanager
def step(name: str) -> Iterator[None]:
    """Count a block as a step, if anything is being timed."""
    stopwatch = _RUNNING.get()
    outer = stopwatch.switch(name) if stopwatch else ""
    try:
        yield
    finally:
        if stopwatch:
            stopwatch.switch(outer)
