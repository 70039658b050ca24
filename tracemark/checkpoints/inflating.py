"""Random access to a deflate stream, by remembering the decompressor's state at intervals."""

import threading
import zlib
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from tracemark.checkpoints.spans import Span
from tracemark.errors import ArtifactError

GZIP = 16 + zlib.MAX_WBITS
RAW = -zlib.MAX_WBITS

_MOST_MARKS = 1024
"""The most saved states of the decompressor. Each takes about 40 KB, and keeps up to one read of input alive."""
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 20
_POSITION = attrgetter("position")


@dataclass(slots=True)
class _Cursor:
    position: int
    consumed: int
    inflater: Any

    def copy(self) -> "_Cursor":
        return replace(self, inflater=self.inflater.copy())


class Inflated:
    """The decompressed bytes of a span, as a `Source`.

    A read starts where the last one stopped, or at the nearest earlier mark, which is a saved state of the
    decompressor. Marks thin out as they multiply.
    """

    def __init__(self, compressed: Span, framing: int) -> None:
        self._compressed = compressed
        self._framing = framing
        self._cursor = _Cursor(0, 0, zlib.decompressobj(framing))
        self._marks = [self._cursor.copy()]
        self._recent: deque[_Cursor] = deque(maxlen=4)
        self._interval = _OUTPUT_BYTES
        self._lock = threading.Lock()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            mark = self._marks[bisect_right(self._marks, offset, key=_POSITION) - 1]
            start = max((one for one in (self._cursor, mark, *self._recent) if one.position <= offset), key=_POSITION)
            if start is not self._cursor:
                self._cursor = start.copy()
            # A parser often steps back a little, as from a zip's last record to its directory.
            if start.position < offset - _INPUT_BYTES and self._skip_to(offset - _INPUT_BYTES):
                self._recent.append(self._cursor.copy())
            if not self._skip_to(offset):
                return 0
            done = 0
            while done < len(buffer) and (data := self._next(len(buffer) - done)):
                buffer[done : done + len(data)] = data
                done += len(data)
            return done

    def check_to_end(self) -> None:
        """Decompress the rest of the stream, so that the checksum at its end is checked."""
        self.read_into(2**63, memoryview(bytearray()))

    def _skip_to(self, offset: int) -> bool:
        while self._cursor.position < offset and self._next(offset - self._cursor.position):
            pass
        return self._cursor.position == offset

    def _next(self, most: int) -> bytes:
        cursor, data = self._cursor, b""
        while not data:
            given = self._compressed.read(cursor.consumed, _INPUT_BYTES)
            if cursor.inflater.eof:
                # A gzip file can be several streams on end, and be padded with zeros.
                if self._framing == RAW or not given.strip(b"\0"):
                    return b""
                cursor.inflater = zlib.decompressobj(self._framing)
            try:
                data = cursor.inflater.decompress(given, min(most, _OUTPUT_BYTES))
            except zlib.error as error:
                raise ArtifactError(f"{self._compressed.name} is damaged: {error}") from error
            if not (data or given or cursor.inflater.eof):
                raise ArtifactError(f"{self._compressed.name} is cut short")
            left = cursor.inflater.unused_data if cursor.inflater.eof else cursor.inflater.unconsumed_tail
            cursor.consumed += len(given) - len(left)
        cursor.position += len(data)
        if cursor.position >= self._marks[-1].position + self._interval:
            self._marks.append(cursor.copy())
            if len(self._marks) > _MOST_MARKS:
                self._marks, self._interval = self._marks[::2], self._interval * 2
        return data

    def __hash__(self) -> int:
        return hash(self._compressed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inflated) and self._compressed == other._compressed
