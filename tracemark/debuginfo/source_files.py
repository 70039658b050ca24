"""The source files that records name: their digests, and where they may be on this machine."""

import hashlib
import importlib.util
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tracemark.formats.notebook_cells import cells_named
from tracemark.support.files import PathLike
from tracemark.support.input_files import note_input

_NAMESAKE_NUMBER = re.compile(r"~\d+(?=\.py$)")


@dataclass(frozen=True, slots=True)
class SourceFile:
    sha256: str
    """Empty when the text was not at hand."""
    lines: Mapping[int, str] = field(default_factory=dict)


def text_digest(lines: Iterable[str]) -> str:
    """The same for a checkout with Windows line ends."""
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")).hexdigest()


def numbered_name(name: str, number: int) -> str:
    """The name of the first, second or later of a program's files that are all called `name`."""
    return name if number == 1 else f"{name.removesuffix('.py')}~{number}.py"


def files_named(name: str, roots: Sequence[PathLike] = ()) -> Iterator[list[str]]:
    """The lines of each file that a record's name may mean: a cell, under the roots, or on the import path."""
    yield from cells_named(name)
    relative = PurePosixPath(_NAMESAKE_NUMBER.sub("", name))
    # The name comes from an artifact, and must not lead to whatever file it likes.
    if relative.is_absolute() or ".." in relative.parts or relative.suffix != ".py" or set(name) & set("\\:\0"):
        return
    for root in (*roots, os.curdir, *sys.path, *_package_roots(relative)):
        try:
            if os.path.isfile(path := Path(root, relative)):
                note_input(path)
                with tokenize.open(path) as file:
                    yield [line.removesuffix("\n") for line in file]
        except (OSError, SyntaxError, ValueError, TypeError):
            continue


def _package_roots(relative: PurePosixPath) -> list[Path]:
    """An editable install need not be on the path. Finding a top-level package does not import it."""
    try:
        spec = importlib.util.find_spec(relative.parts[0]) if relative.parts[0].isidentifier() else None
    except (ImportError, ValueError):
        return []
    return [Path(folder).parent for folder in (spec and spec.submodule_search_locations) or ()]
