"""File access that fails with an ArtifactError and never leaves half a file."""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tracemark.errors import ArtifactError, UsageError

PathLike = str | os.PathLike[str]


def path_text(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path, not {type(path).__name__}")
    return os.fspath(path)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only once the writing has succeeded."""
    target = Path(os.path.realpath(path_text(path)))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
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


def map_file(path: PathLike) -> memoryview:
    """The file's bytes, mapped read-only. The mapping ends when the last view of it is dropped."""
    try:
        with open(path_text(path), "rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise ArtifactError(f"{os.fspath(path)} is empty")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise ArtifactError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
