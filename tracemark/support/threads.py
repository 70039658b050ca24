"""Writes and hashes files in the background, and lets one thread cancel the work of another."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO, TypeVar

from tracemark.support.terminal import progress

_Digest = TypeVar("_Digest")

_MOST_WAITING_BYTES = 1 << 28
_MOST_BYTES_BEFORE_THE_NEWEST = 1 << 25
"""A short queue lets the caller reuse memory, which is far quicker than touching new pages."""
_STEP_BYTES = 1 << 24
_LEAST_SHOWN_BYTES = 1 << 24


class BackgroundWriter:
    """A file writer that works on other threads, while the caller prepares what comes next.

    The content given to it must not change afterwards. A failure is raised by a later call, or at the end.
    """

    def __init__(self, file: BinaryIO, stack: ExitStack, advance: Callable[[float], None]) -> None:
        self._file = file
        self._advance = advance
        self._position = file.tell()
        self._writing, self._hashing = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        for threads in (self._writing, self._hashing):
            stack.callback(threads.shutdown, cancel_futures=True)
        self._waiting: deque[tuple[int, list[Future[Any]]]] = deque()
        self._waiting_bytes = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> int:
        self._position = position
        return position

    def write(self, content: bytes | memoryview) -> None:
        self._submit(content)

    def write_hashed(
        self, content: bytes | memoryview, digest_of: Callable[[bytes | memoryview], _Digest]
    ) -> Future[_Digest]:
        """Write the content, while another thread calls `digest_of` on it."""
        digest = self._hashing.submit(digest_of, content)
        self._submit(content, digest)
        return digest

    def wait(self, most_bytes: int = -1) -> None:
        """Block until at most `most_bytes` are queued. By default, wait for everything."""
        while self._waiting and self._waiting_bytes > most_bytes:
            size, jobs = self._waiting.popleft()
            self._waiting_bytes -= size
            for job in jobs:
                job.result()

    def _submit(self, content: bytes | memoryview, *others: Future[Any]) -> None:
        self._waiting.append((len(content), [self._writing.submit(self._write, self._position, content), *others]))
        self._position += len(content)
        self._waiting_bytes += len(content)
        self.wait(min(len(content) + _MOST_BYTES_BEFORE_THE_NEWEST, _MOST_WAITING_BYTES))

    def _write(self, position: int, content: bytes | memoryview) -> None:
        self._file.seek(position)
        for start in range(0, len(content), _STEP_BYTES):
            self._advance(self._file.write(memoryview(content)[start : start + _STEP_BYTES]))


@contextmanager
def background_writer(file: BinaryIO, total: int) -> Iterator[BackgroundWriter]:
    """Yield a `BackgroundWriter` for the file, with a progress bar that counts towards `total` bytes."""
    with ExitStack() as stack:
        is_long = total >= _LEAST_SHOWN_BYTES
        advance = stack.enter_context(progress("Writing weights", total)) if is_long else lambda amount: None
        writer = BackgroundWriter(file, stack, advance)
        yield writer
        writer.wait()


class Cancelled(Exception):
    """The exception that unwinds work whose caller has stopped waiting."""


class Cancellation:
    """The means to stop one piece of work. Of `request` and `commit`, the one that is called first wins."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_requested = self._is_committed = False
        self._interrupts: list[Callable[[], object]] = []

    def request(self) -> bool:
        """Ask the work to stop. Return False if it has already committed."""
        with self._lock:
            self._is_requested = not self._is_committed
            while self._is_requested and self._interrupts:
                self._interrupts.pop()()
            return self._is_requested

    def check(self) -> None:
        if self._is_requested:
            raise Cancelled

    def on_request(self, interrupt: Callable[[], object]) -> None:
        """Have the cancelling thread call `interrupt`. This stops work that cannot call `check`."""
        with self._lock:
            self.check()
            self._interrupts.append(interrupt)

    def commit(self) -> None:
        """Mark the point from which the work has effects, and so must run to its end."""
        with self._lock:
            self.check()
            self._is_committed = True


LOAD_CANCELLATION: ContextVar[Cancellation | None] = ContextVar("LOAD_CANCELLATION", default=None)
"""The cancellation of the `Model.load` that this thread is working on."""


def stop_if_cancelled() -> None:
    if cancellation := LOAD_CANCELLATION.get():
        cancellation.check()
