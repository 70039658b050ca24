"""Spans: runs of bytes in a file or inside an archive. They hold nothing open, and equal ones have equal bytes."""

import io
import os
import zlib
from dataclasses import dataclass, field
from typing import Any, Protocol

from tracemark.checkpoints.parsing import parsing
from tracemark.errors import ArtifactError
from tracemark.support.file_kinds import START_BYTES, FileKind, file_kind
from tracemark.support.files import reading
from tracemark.support.json_files import parse_json
from tracemark.support.limits import LARGEST_PICKLE, LARGEST_TEXT, check_size

_LARGEST_LFS_POINTER = 1023


class Source(Protocol):
    """The bytes that spans are cut from: a file, a buffer or a decompressed stream."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill the buffer, or as much of it as there is to read, and return how much that was."""


@dataclass(frozen=True, slots=True)
class DiskFile:
    """A file that is opened for each read, and must not have changed since `version` was taken."""

    path: str
    version: tuple[int, int, int]

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with reading(self.path) as file:
            file.seek(offset)
            count = file.readinto(buffer)
            # Asking afterwards also finds a write that came during the read.
            if _version(os.fstat(file.fileno())) != self.version:
                raise ArtifactError(f"{self.path} has changed since the checkpoint was opened")
        return count


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """Return what identifies a file's content. A copy can keep the size and mtime, but no program can set the ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, slots=True)
class _Memory:
    data: bytes

    def read_into(self, offset: int, buffer: memoryview) -> int:
        piece = memoryview(self.data)[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)


@dataclass(frozen=True, slots=True)
class Span:
    source: Source
    start: int
    size: int
    name: str = field(compare=False)
    """The file's name, as messages show it."""
    crc32: int | None = field(default=None, compare=False)
    """The checksum, which is checked whenever the whole span is read at once."""

    def part(self, offset: int, size: int, holding: str) -> "Span":
        """Return a span inside this one. If it does not fit, the error calls its content `holding`."""
        if min(offset, size) < 0:
            raise ArtifactError(f"{self.name} is damaged: {holding} has a negative offset or length")
        if offset + size > self.size:
            raise ArtifactError(
                f"{self.name} is cut short: {holding} ends at byte {offset + size:,}, and there are {self.size:,}"
            )
        return Span(self.source, self.start + offset, size, self.name)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) > self.size or self.source.read_into(self.start + offset, buffer) < len(buffer):
            raise ArtifactError(f"{self.name} is cut short")
        if self.crc32 is not None and len(buffer) == self.size and zlib.crc32(buffer) != self.crc32:
            raise ArtifactError(f"{self.name} is damaged: the data at byte {self.start:,} does not match its checksum")

    def read(self, offset: int = 0, most: int | None = None) -> bytes:
        offset = min(offset, self.size)
        left = self.size - offset
        buffer = bytearray(left if most is None else min(most, left))
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def json(self) -> Any:
        with parsing(self.name, "JSON"):
            check_size("it", self.size, LARGEST_TEXT)
            return parse_json(self.read())

    def pickled(self) -> io.BytesIO:
        """Read the whole span for an unpickler. Raise ValueError if it is too large for one."""
        check_size("it", self.size, LARGEST_PICKLE)
        return io.BytesIO(self.read())

    def stream(self) -> io.BufferedReader:
        """Return the span as a file object, for the libraries that parse those."""
        return _BoundedReader(_Stream(self))


class _BoundedReader(io.BufferedReader):
    """A reader that limits each read, since a parser asks for what a header says, and that is allocated up front."""

    def read(self, size: int | None = -1) -> bytes:
        check_size("one of its records", size or 0, LARGEST_TEXT)
        return super().read(size)

    def readline(self, size: int | None = LARGEST_TEXT) -> bytes:
        return super().readline(size)


class _Stream(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self._span.size - self._position, 0)]
        count = self._span.source.read_into(self._span.start + self._position, wanted)
        self._position += count
        return count


def file_span(path: str) -> Span:
    with reading(path) as file:
        status = os.fstat(file.fileno())
    return Span(DiskFile(os.path.realpath(path), _version(status)), 0, status.st_size, path)


def memory_span(data: bytes, name: str) -> Span:
    return Span(_Memory(data), 0, len(data), name)


def refuse_lfs_pointer(span: Span) -> Span:
    """Return the span, or raise an error if it is a Git LFS pointer that only stands for the file."""
    if span.size <= _LARGEST_LFS_POINTER and file_kind(span.read(0, START_BYTES)) is FileKind.LFS_POINTER:
        raise ArtifactError(f"{span.name} is {FileKind.LFS_POINTER}")
    return span
