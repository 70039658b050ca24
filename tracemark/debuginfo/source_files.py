"""Finds the source files and notebook cells that debug records name, and digests their text."""

import hashlib
import importlib.util
import linecache
import os
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tracemark.support.files import PathLike
from tracemark.support.input_files import note_input

_KERNEL_FILE = re.compile(r".*[/\\]ipykernel_\d+[/\\](\d+\.py)")

_NAMESAKE_NUMBER = re.compile(r"~\d+(?=\.py$)")


@dataclass(frozen=True, slots=True)
class SourceFile:
    sha256: str
    """The digest of the file's text, or "" when the text was not at hand."""
    lines: Mapping[int, str] = field(default_factory=dict)


def text_digest(lines: Iterable[str]) -> str:
    """Return a SHA-256 of the lines, which is the same for a checkout with Windows line ends."""
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")).hexdigest()


def numbered_name(name: str, number: int) -> str:
    """Return the name for the first, second or later of a program's files that are all called `name`."""
    return name if number == 1 else f"{name.removesuffix('.py')}~{number}.py"


def merged_sources(tables: Iterable[Mapping[str, SourceFile]]) -> dict[str, SourceFile]:
    """Join the source files of several parts. A file whose text differs between them loses its digest and lines."""
    merged: dict[str, SourceFile] = {}
    for name, file in (item for sources in tables for item in sources.items()):
        seen = merged.get(name, file)
        lines = dict(sorted({**seen.lines, **file.lines}.items()))
        is_one_text = seen.sha256 == file.sha256 and seen.lines.items() <= lines.items()
        merged[name] = SourceFile(file.sha256, lines) if is_one_text else SourceFile("")
    return dict(sorted(merged.items()))


def cell_name(path: str) -> str | None:
    """Return a stable name for a notebook cell: the number in its prompt if its shell runs here. None for a file."""
    # A kernel's own path for a cell has a process id in it.
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = getattr(getattr(shell, "compile", None), "format_code_name", lambda path: None)(path)
    if label and (number := re.search(r"\d+", label[1])):
        return f"<cell {number[0]}>"
    return found[1] if (found := _KERNEL_FILE.fullmatch(path)) else None


def files_named(name: str, roots: Sequence[PathLike] = ()) -> Iterator[list[str]]:
    """Yield the lines of each file that a record's name may mean: a cell, under the roots, or on the import path."""
    return (lines for _, lines in found_files(name, roots))


def found_files(name: str, roots: Sequence[PathLike] = ()) -> Iterator[tuple[Path | None, list[str]]]:
    """Yield what `files_named` does, each after its path, which a cell lacks."""
    yield from ((None, lines) for lines in _cells_named(name))
    relative = PurePosixPath(_NAMESAKE_NUMBER.sub("", name))
    # The name comes from an artifact, and must not lead to whatever file it likes.
    if relative.is_absolute() or ".." in relative.parts or relative.suffix != ".py" or set(name) & set("\\:\0"):
        return
    for root in (*roots, os.curdir, *sys.path, *_package_roots(relative)):
        try:
            if os.path.isfile(path := Path(root, relative)):
                note_input(path)
                with tokenize.open(path) as file:
                    yield path, [line.removesuffix("\n") for line in file]
        except (OSError, SyntaxError, ValueError, TypeError):
            continue


def _cells_named(name: str) -> Iterator[list[str]]:
    """Yield the lines of each cell of this process that a record's name may mean. Only `linecache` has them."""
    # A copy, since other threads and finalizers may change the cache even while its items are being listed.
    for path, entry in linecache.cache.copy().items():
        if len(entry) > 1 and (cell_name(path) or (path.startswith("<") and path)) == name:
            yield [line.removesuffix("\n") for line in entry[2]]


def _package_roots(relative: PurePosixPath) -> list[Path]:
    """Return the folders that hold the top-level package, without importing it. It may be an editable install."""
    try:
        spec = importlib.util.find_spec(relative.parts[0]) if relative.parts[0].isidentifier() else None
    except (ImportError, ValueError):
        return []
    return [Path(folder).parent for folder in (spec and spec.submodule_search_locations) or ()]
