"""File access that fails with an ArtifactError and never leaves half a file."""

import hashlib
import mmap
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from tracemark.errors import ArtifactError, UsageError

PathLike = str | os.PathLike[str]


def path_text(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path, not {type(path).__name__}")
    if "\0" in (text := os.fspath(path)):
        raise UsageError(f"the path {text!r} has a NUL character in it")
    return text


def partial_in(folder: Path) -> Path:
    """A new hidden name, for something that is still being written."""
    return folder / f".{secrets.token_hex(8)}.partial"


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only once the writing has succeeded."""
    target = Path(os.path.realpath(path_text(path)))
    partial = partial_in(target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ArtifactError(f"cannot write {os.fspath(path)}: {error.strerror}") from error


@contextmanager
def reading(path: PathLike) -> Iterator[BufferedReader]:
    """Open a regular file. A pipe or a device, which might never end, is refused without being opened."""
    try:
        mode = os.stat(path_text(path)).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise ArtifactError(f"cannot read {os.fspath(path)}: it is not a regular file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise ArtifactError(f"cannot read {os.fspath(path)}: {error.strerror}") from error


def map_file(path: PathLike, may_be_empty: bool = False) -> memoryview:
    """The file's bytes, mapped read-only. The mapping ends when the last view of it is dropped."""
    with reading(path) as file:
        if os.fstat(file.fileno()).st_size:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if not may_be_empty:
        raise ArtifactError(f"{os.fspath(path)} is empty")
    return memoryview(b"")


def file_sha256(path: PathLike) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
