"""Reads and writes files, failing with an ArtifactError and never leaving half a file."""

import hashlib
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from tracemark.errors import ArtifactError, UsageError
from tracemark.support.input_files import note_input, refuse_if_input
from tracemark.support.mapped_files import file_contents, note_opened
from tracemark.support.staging import Approval, staging_for
from tracemark.support.threads import stop_if_cancelled

PathLike = str | os.PathLike[str]

_HASHED_BYTES = 1 << 18


def path_text(path: PathLike) -> str:
    """Return the path as a string, or raise a UsageError if no file can have it."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected a path, not {type(path).__name__}")
    if "\0" in (text := os.fspath(path)):
        raise UsageError(f"the path {text!r} has a NUL character in it")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        encoding = sys.getfilesystemencoding()
        raise UsageError(f"the path {text!r} cannot be spelled in {encoding}, this locale's encoding") from None
    return text


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn an OSError in the block into an ArtifactError that says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


def file_stamp(path: PathLike) -> tuple[int, ...]:
    """Return what changes whenever a file is written or replaced. It is empty if the file cannot be reached."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def replaceable(path: PathLike, through_link: bool = True) -> Path:
    """Return the file that a save to `path` replaces, refusing an input, a device or a read-only file."""
    folder, name = os.path.split(text := path_text(path))
    if name in ("", os.curdir, os.pardir) or os.path.isdir(text):
        raise ArtifactError(f"cannot write {text or repr(text)}: it names a folder")
    target = Path(os.path.realpath(text)) if through_link else Path(os.path.realpath(folder), name)
    refuse_if_input(target)
    with writing(text), suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(text).st_mode):
            raise ArtifactError(f"cannot write {text}: it is not a regular file")
        if not target.is_symlink() and not os.access(target, os.W_OK):
            raise ArtifactError(f"cannot write {text}: it is read-only")
    return target


@contextmanager
def replacing(path: PathLike, approve: Approval | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only once the writing has succeeded and is on the disk."""
    with writing(path), staging_for(replaceable(path)) as staging:
        with staging.new.open("xb") as file:
            yield file
        if approve:
            approve(staging.new)
        staging.commit()


@contextmanager
def reading(path: PathLike) -> Iterator[BufferedReader]:
    """Open a regular file. A pipe or a device, which might never end, is refused without being opened."""
    try:
        mode = os.stat(path_text(path)).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise ArtifactError(f"cannot read {os.fspath(path)}: it is not a regular file")
        with open(path, "rb") as file:
            note_opened(file)
            note_input(path)
            yield file
    except OSError as error:
        raise ArtifactError(f"cannot read {os.fspath(path)}: {error.strerror}") from error


def map_file(path: PathLike, may_be_empty: bool = False) -> memoryview:
    """Return the file's bytes, read-only. A large file is mapped, until the last view of it is dropped."""
    with reading(path) as file:
        if not (contents := file_contents(file)) and not may_be_empty:
            raise ArtifactError(f"{os.fspath(path)} is empty")
    return contents


def file_sha256(path: PathLike) -> str:
    digest = hashlib.sha256()
    with reading(path) as file:
        while chunk := file.read(_HASHED_BYTES):
            stop_if_cancelled()
            digest.update(chunk)
    return digest.hexdigest()
