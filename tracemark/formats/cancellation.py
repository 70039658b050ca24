"""Lets one thread stop the work of another."""

import threading
from collections.abc import Callable
from contextvars import ContextVar


class Cancelled(Exception):
    """Unwinds work that nobody waits for any more."""


class Cancellation:
    """Of `request` and `commit`, the one that comes first wins."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_requested = self._is_committed = False
        self._interrupts: list[Callable[[], object]] = []

    def request(self) -> bool:
        """False if it comes too late."""
        with self._lock:
            self._is_requested = not self._is_committed
            while self._is_requested and self._interrupts:
                self._interrupts.pop()()
            return self._is_requested

    def check(self) -> None:
        if self._is_requested:
            raise Cancelled

    def on_request(self, interrupt: Callable[[], object]) -> None:
        """For work that cannot call `check`. `interrupt` runs on the thread that asks."""
        with self._lock:
            self.check()
            self._interrupts.append(interrupt)

    def commit(self) -> None:
        """From here on the work has effects, so it runs to its end."""
        with self._lock:
            self.check()
            self._is_committed = True


LOAD_CANCELLATION: ContextVar[Cancellation | None] = ContextVar("LOAD_CANCELLATION", default=None)
"""That of the load which this thread is working on."""


def stop_if_cancelled() -> None:
    if cancellation := LOAD_CANCELLATION.get():
        cancellation.check()
