"""Finds the text that a program was exported from, for the digests and the embedded lines of the debug table."""

import linecache
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from tracemark.formats.source_files import SourceFile, files_named, text_digest

_EXPORTED_HERE: dict[str, list[str]] = {}
"""By digest. A notebook's cell, or a file that has changed since, can be found nowhere else."""


def remember(path: str) -> str:
    """The digest of a file's text as it is now, or "" when there is no text."""
    if not (lines := _cached_lines(path)):
        return ""
    digest = text_digest(lines)
    _EXPORTED_HERE[digest] = lines
    return digest


def _cached_lines(path: str) -> list[str]:
    linecache.checkcache(path)
    return [line.removesuffix("\n") for line in linecache.getlines(path)]


class SourceEvidence:
    """What a program says of its source files: a digest from `tracemark.export`, or the lines its traces quote."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests = digests
        self._paths: dict[str, str] = {}
        self._quotes: dict[str, dict[int, str]] = {}

    def mention(self, name: str) -> None:
        self._quotes.setdefault(name, {})

    def quote(self, name: str, path: str, line: int, text: str | None) -> None:
        self._paths[name] = path
        self._quotes.setdefault(name, {}).update({line: text.strip()} if text else {})

    def files(self) -> dict[str, SourceFile]:
        return {name: self._file(name) for name in self._quotes}

    def _file(self, name: str) -> SourceFile:
        for lines in self._candidates(name):
            digest, numbered = text_digest(lines), dict(enumerate(lines, 1))
            quotes_hold = all(numbered.get(line, "").strip() == text for line, text in self._quotes[name].items())
            if self._digests[name] == digest if name in self._digests else quotes_hold:
                return SourceFile(digest, numbered)
        return SourceFile(self._digests.get(name, ""))

    def _candidates(self, name: str) -> Iterator[list[str]]:
        known = _EXPORTED_HERE.get(self._digests.get(name, "")) or _cached_lines(self._paths.get(name, ""))
        return chain([known] if known else [], files_named(name))


def merged_sources(programs: Iterable[Mapping[str, SourceFile]]) -> dict[str, SourceFile]:
    """A name that stands for different texts in different programs is left without any."""
    merged: dict[str, SourceFile] = {}
    for name, file in (item for files in programs for item in files.items()):
        merged[name] = file if merged.get(name, file).sha256 == file.sha256 else SourceFile("")
    return merged
