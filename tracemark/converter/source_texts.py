"""Finds the text that a program was exported from, for the digests and the embedded lines of the debug table."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain

from tracemark.converter.running_texts import exported_lines, present_lines
from tracemark.debuginfo.source_files import SourceFile, files_named, text_digest


class SourceEvidence:
    """What a program says of its source files: a digest from `tracemark.export`, or the lines its traces quote."""

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests = digests
        self._paths: dict[str, str] = {}
        self._quotes: dict[str, dict[int, str]] = {}

    def mention(self, name: str) -> None:
        self._quotes.setdefault(name, {})

    def quote(self, name: str, path: str, line: int, text: str | None) -> None:
        # The path comes from a program, and must not lead to whatever file it likes.
        if path.endswith(".py") or not os.path.isfile(path):
            self._paths[name] = path
        self._quotes.setdefault(name, {}).update({line: text.strip()} if text else {})

    def files(self) -> dict[str, SourceFile]:
        return {name: self._file(name) for name in self._quotes}

    def _file(self, name: str) -> SourceFile:
        """Where the file is not at hand, the lines that its traces quote stand for it."""
        recorded, quotes = self._digests.get(name), self._quotes[name]
        for lines in self._candidates(name):
            digest, numbered = text_digest(lines), dict(enumerate(lines, 1))
            quotes_hold = bool(quotes) and all(numbered.get(line, "").strip() == text for line, text in quotes.items())
            if quotes_hold if recorded is None else recorded == digest:
                return SourceFile(digest, numbered)
        return SourceFile("", quotes) if recorded is None else SourceFile(recorded)

    def _candidates(self, name: str) -> Iterator[list[str]]:
        known = exported_lines(self._digests.get(name, "")) or present_lines(self._paths.get(name, ""))
        return chain([known] if known else [], files_named(name))
