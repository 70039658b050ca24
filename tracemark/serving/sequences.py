"""Keeps a model's state between the requests of a sequence, as Triton's sequence extension describes."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

from tracemark.runtime import Session
from tracemark.serving.failures import Refused
from tracemark.serving.models import Version

SequenceId = int | str


@dataclass(eq=False, slots=True)
class _Sequence:
    version: Version
    """The version that it started on, and stays on. A state may mean nothing to the next."""
    session: Session
    requests: int = 0
    """How many of its requests wait or run."""
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    """The open sequences, of which there may be `most`. One that has no request for `idle_seconds` is dropped."""

    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most, self.idle_seconds = most, idle_seconds
        self._open: dict[SequenceId, _Sequence] = {}
        self.check_allowed: Callable[[], None] = lambda: None
        """Raises `Refused` where the next request of a sequence might go to another process."""

    def __len__(self) -> int:
        return len(self._open)

    def version_of(self, key: SequenceId) -> Version:
        self.check_allowed()
        if key not in self._open:
            raise Refused(
                f"the sequence {key!r} is not open: it has ended, or was idle for {self.idle_seconds:g} seconds, "
                "or its first request lacked sequence_start"
            )
        return self._open[key].version

    @contextmanager
    def step(self, key: SequenceId, version: Version, starts: bool, ends: bool) -> Iterator[Session]:
        """Yield the session for one request. If that fails, it neither opens its sequence nor ends it."""
        if starts:
            self._start(key, version)
        sequence = self._open[key]
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.requests += 1
        sequence.version.hold()
        is_over = starts
        try:
            yield sequence.session
            is_over = ends
        finally:
            sequence.requests -= 1
            sequence.version.release()
            if self._open.get(key) is sequence:
                if is_over:
                    self._drop(key)
                elif not sequence.requests:
                    sequence.expiry = asyncio.get_running_loop().call_later(self.idle_seconds, self._drop, key)

    def clear(self) -> None:
        for key in list(self._open):
            self._drop(key)

    def _start(self, key: SequenceId, version: Version) -> None:
        self.check_allowed()
        if key in self._open:
            self._drop(key)
        if len(self._open) >= self._most:
            raise Refused(f"{self._most} sequences are open, which is the limit", HTTPStatus.TOO_MANY_REQUESTS)
        version.hold()
        self._open[key] = _Sequence(version, version.model.new_session())

    def _drop(self, key: SequenceId) -> None:
        sequence = self._open.pop(key)
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.version.release()
