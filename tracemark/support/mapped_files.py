"""Reads large files in place, safely even if another program writes to them.

A memory mapping shows whatever is written to its file, and reading past a truncated end kills the process. So code that
reads one does it inside `unchanged`, which refuses a file that has changed. On Linux it also takes a lease, which makes
a writer wait until the block ends. A small file is simply copied into memory, and needs neither.

Windows cannot replace, move or delete a file that is mapped, nor move a folder that holds one. So there every file is
copied, whatever its size, and a loaded model keeps none of its files open.
"""

import hashlib
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from io import BufferedReader
from typing import NamedTuple, Self

from tracemark.errors import ArtifactError
from tracemark.support.leases import Lease, Leases
from tracemark.support.threads import stop_if_cancelled

LARGEST_COPIED = 1 << 23
_HASHED_BYTES = 1 << 24
_MOST_HASHING_THREADS = 8


class Digest(NamedTuple):
    """The hash that a range of a file must have, and the error message for a mismatch."""

    start: int
    end: int
    expected: bytes | int
    """A SHA-256, or as an int, a CRC-32."""
    fault: str

    def check(self, file: memoryview) -> None:
        sha256, crc32 = hashlib.sha256(), 0
        for start in range(self.start, self.end, _HASHED_BYTES):
            stop_if_cancelled()
            piece = file[start : min(start + _HASHED_BYTES, self.end)]
            if isinstance(self.expected, int):
                crc32 = zlib.crc32(piece, crc32)
            else:
                sha256.update(piece)
        if self.expected != (crc32 if isinstance(self.expected, int) else sha256.digest()):
            raise ArtifactError(self.fault)


class MappedFile(mmap.mmap):
    """A read-only mapping that remembers the state in which its file was opened."""

    def __new__(cls, file: BufferedReader) -> Self:
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __init__(self, file: BufferedReader) -> None:
        self._path, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.digests: Sequence[Digest] = ()
        """The digests that the file was verified against, if it was."""
        self.holds_writers_back = False
        """Whether the file cannot be truncated inside `unchanged`."""
        self._leases = Leases(self._descriptor)
        with suppress(OSError):
            self._leases.end(self._leases.begin())
            self.holds_writers_back = True

    def release_pages(self) -> None:
        """Let go of the pages that were read. They come back from the system's cache if they are read again."""
        if sys.platform != "win32":
            with suppress(OSError):  # Locked pages stay.
                self.madvise(mmap.MADV_DONTNEED)

    def _leased(self) -> Lease | None:
        try:
            return self._leases.begin() if self.holds_writers_back else None
        except BlockingIOError:
            raise ArtifactError(f"{self._path} cannot be read while a program has it open for writing") from None
        except OSError:
            return None  # The process has given up its rights to the file since opening it.

    def _checked_status(self) -> os.stat_result:
        """Return the file's present status, or raise if its content differs from what was opened.

        Times alone do not tell: `touch` and `mv` change them, and `cp -p` can put one back. So the digests decide.
        """
        old, new = self._status, os.fstat(self._descriptor)
        is_same = _version(new) == _version(old)
        # A save that replaces the file unlinks it, which accounts for a new ctime.
        is_touched = new.st_ctime_ns != old.st_ctime_ns and new.st_nlink == old.st_nlink
        if new.st_size != len(self) or not (is_same or self.digests):
            raise self._changed()
        if is_touched or not is_same:
            try:
                for digest in self.digests:
                    digest.check(memoryview(self))
            except ArtifactError:
                raise self._changed() from None
            self.release_pages()
        self._status = new
        return new

    def _changed(self) -> ArtifactError:
        return ArtifactError(
            f"{self._path} was written to after it was opened, so open it again. "
            "To replace a file that is in use, rename the new one over it, as `mv` does"
        )


def mapped_files(views: Iterable[memoryview]) -> list[MappedFile]:
    """Return the files behind those views that are mapped."""
    return [view.obj for view in views if isinstance(view.obj, MappedFile)]


@contextmanager
def unchanged(files: Iterable[MappedFile]) -> Iterator[None]:
    """Raise an ArtifactError if any of the files has been written to, before the block or during it."""
    # Each call of a model passes through here, so this nests no further context managers, which are slow.
    leases, versions = [], []
    try:
        for file in files:
            if lease := file._leased():
                leases.append((file, lease))
            versions.append((file, _version(file._checked_status())))
        yield
    finally:
        changed = [file for file, version in versions if _version(os.fstat(file._descriptor)) != version]
        for file, lease in leases:
            file._leases.end(lease)
        if changed:
            raise changed[0]._changed()


def file_contents(file: BufferedReader) -> memoryview:
    """Return the bytes of an open file, read-only, either mapped or copied."""
    load = _LOAD.get()
    if load and file.name in load.contents:
        return load.contents[file.name]
    if _is_mapped(size := os.fstat(file.fileno()).st_size):
        view = memoryview(MappedFile(file))
    else:
        # Whole pages keep the weights aligned as they are in the file. Windows counts copy-on-write ones twice.
        access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
        view = memoryview(mmap.mmap(-1, size or 1, access=access))[:size]
        view = view[: file.readinto(view)].toreadonly()
    if load:
        load.contents[file.name] = view
        load.held.enter_context(unchanged(mapped_files([view])))
    return view


def is_checked_later(size: int) -> bool:
    """Return whether `check_digests` would leave a file of this size to other threads."""
    return _is_mapped(size) and _LOAD.get() is not None


def _is_mapped(size: int) -> bool:
    return size > LARGEST_COPIED and sys.platform != "win32"


def check_digests(file: memoryview, digests: Sequence[Digest], cover_all: bool = True) -> None:
    """Raise an ArtifactError for damage: at once, or for a large file inside `loading`, when that block ends.

    If the digests `cover_all` that is read from the file, they can later tell whether it is still the same.
    """
    if not isinstance(file.obj, MappedFile) or not (load := _LOAD.get()):
        with unchanged(mapped_files([file])):
            for digest in digests:
                digest.check(file)
        return
    file.obj.digests = digests if cover_all else ()
    load.held.callback(file.obj.release_pages)
    longest_first = sorted(digests, key=lambda one: one.start - one.end)
    load.checks += [load.threads.submit(copy_context().run, one.check, file) for one in longest_first]


class _Load:
    def __init__(self, held: ExitStack) -> None:
        self.held = held
        self.opened: dict[str, os.stat_result] = {}
        self.contents: dict[str, memoryview] = {}
        self.threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_HASHING_THREADS))
        self.checks: list[Future[None]] = []

    def wait(self) -> None:
        for check in self.checks:
            check.result()


_LOAD: ContextVar[_Load | None] = ContextVar("load", default=None)


@contextmanager
def loading() -> Iterator[None]:
    """Read one artifact in the block, while other threads verify its weights. An inner block joins the outer one.

    The block fails at its end if the weights are damaged, or if the files that it read may be from different saves.
    """
    if _LOAD.get():
        yield
        return
    with ExitStack() as held:
        token = _LOAD.set(load := _Load(held))
        try:
            try:
                yield
            except ArtifactError:
                load.wait()  # Damage is the likelier cause.
                raise
            load.wait()
        finally:
            _LOAD.reset(token)
            load.threads.shutdown(cancel_futures=True)
            load.contents.clear()
            load.checks.clear()
    if len(load.opened) > 1:
        for path, status in load.opened.items():
            require_same(path, status)


def note_opened(file: BufferedReader) -> None:
    """Tell the present `loading` block, if there is one, about a file that it reads."""
    if load := _LOAD.get():
        load.opened.setdefault(file.name, os.fstat(file.fileno()))


def require_same(path: str, old: os.stat_result) -> None:
    """Raise an ArtifactError if the path leads to other content than when it had the status `old`."""
    with suppress(OSError):
        if not os.path.samestat(old, new := os.stat(path)) or _version(old) != _version(new):
            raise ArtifactError(f"{path} was replaced while it was being read, so open it again")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
