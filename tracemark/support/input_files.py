"""Remembers the files that a job has read, so that it does not write over one of them.

Every reader notes what it opens, and every writer asks first, so no command needs a list of its own inputs. A file is
known by its inode, which is the same through any link and any spelling of its path.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import TypeAlias

from tracemark.errors import UsageError

InputFiles: TypeAlias = Mapping[tuple[int, int], str]
"""The real paths of files, by device and inode."""
NO_FILES: InputFiles = MappingProxyType({})

_INPUTS: ContextVar[dict[tuple[int, int], str] | None] = ContextVar("inputs", default=None)


@contextmanager
def keeping_inputs(earlier: InputFiles = NO_FILES) -> Iterator[InputFiles]:
    """Refuse any save in the block that would replace an `earlier` file or one that it has read. Yield those files."""
    outer = _INPUTS.get()
    token = _INPUTS.set(inputs := {**(outer or {}), **earlier})
    try:
        yield inputs
    finally:
        _INPUTS.reset(token)
        note_inputs(inputs)


def note_input(path: str | os.PathLike[str]) -> None:
    with suppress(OSError, ValueError):
        if _INPUTS.get() is not None:
            note_inputs({_inode(path): os.path.realpath(path)})


def note_inputs(files: InputFiles) -> None:
    if (inputs := _INPUTS.get()) is not None:
        inputs |= files


def allow_replacing(*paths: str | os.PathLike[str]) -> None:
    """Forget that these files were read, for a job that is meant to change them in place."""
    for path in paths:
        with suppress(OSError):
            (_INPUTS.get() or {}).pop(_inode(path), None)


def refuse_if_input(path: str | os.PathLike[str]) -> None:
    """Raise a UsageError if the present `keeping_inputs` block has read that file."""
    with suppress(OSError):
        # An inode's number is used again once its file is deleted, so the path must still lead to it.
        if (read := (_INPUTS.get() or NO_FILES).get(inode := _inode(path))) and _inode(read) == inode:
            raise overwriting_error(path, read)


def overwriting_error(output: str | os.PathLike[str], read: str) -> UsageError:
    return UsageError(f"writing {os.fspath(output)} would overwrite or change {read}, which is being read")


def _inode(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
