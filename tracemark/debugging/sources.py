"""The source text behind records. A file is shown only if it is the one that was converted."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from tracemark.debugging.paths import path_list
from tracemark.errors import UsageError
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.files import PathLike
from tracemark.formats.source_files import SourceFile, files_named, text_digest


class Availability(StrEnum):
    MATCHING = "matching"
    EMBEDDED = "embedded"
    UNVERIFIED = "unverified"
    CHANGED = "changed"
    MISSING = "missing"


_CAVEATS = {
    Availability.EMBEDDED: "only the lines embedded in the artifact are at hand",
    Availability.UNVERIFIED: "the artifact has no digest of this file, so it may have changed",
    Availability.CHANGED: "the file has changed since the conversion, so it is not shown",
    Availability.MISSING: "the file is not on the import path or under a source root (--source-root)",
}


@dataclass(frozen=True, slots=True)
class SourceText:
    availability: Availability
    lines: Mapping[int, str]
    has_changed: bool = False

    @property
    def caveat(self) -> str | None:
        """What a reader must be told beside these lines."""
        if self.has_changed and self.lines:
            return "the file has changed since the conversion, so only the lines embedded in the artifact are shown"
        return _CAVEATS.get(self.availability)


class Sources(dict[str, SourceText]):
    """By file name, each looked for on first use."""

    def __init__(self, table: DebugTable, roots: Sequence[PathLike] = ()) -> None:
        self._recorded = table.sources
        self._roots = path_list(roots, "source_roots")
        if absent := [root for root in self._roots if not os.path.isdir(root)]:
            raise UsageError(f"the source root {absent[0]} is not a folder")

    def __missing__(self, name: str) -> SourceText:
        self[name] = self._find(name, self._recorded.get(name, SourceFile("")))
        return self[name]

    def _find(self, name: str, recorded: SourceFile) -> SourceText:
        has_changed = False
        for lines in (lines for tail in _tails(name) for lines in files_named(tail, self._roots)):
            numbered = dict(enumerate(lines, 1))
            if not recorded.sha256 and not recorded.lines:
                return SourceText(Availability.UNVERIFIED, numbered)
            if text_digest(lines) == recorded.sha256 if recorded.sha256 else _quotes_hold(recorded.lines, numbered):
                return SourceText(Availability.MATCHING, numbered)
            has_changed = True
        without_lines = Availability.CHANGED if has_changed else Availability.MISSING
        return SourceText(Availability.EMBEDDED if recorded.lines else without_lines, recorded.lines, has_changed)


def change_notes(texts: Mapping[str, SourceText]) -> list[str]:
    """For a result that gives line numbers, which would mislead in a file that has changed."""
    return [f"{name} has changed since the conversion" for name, text in texts.items() if text.has_changed]


def _tails(name: str) -> list[str]:
    """Another exporter's paths are absolute. They are never opened, but what they end with is looked for."""
    root, *steps = name.split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))] if not root or root.endswith(":") else [name]


def _quotes_hold(quotes: Mapping[int, str], lines: Mapping[int, str]) -> bool:
    """Another exporter's traces have no digest, but they quote each line that they name."""
    return all(lines.get(number, "").strip() == text for number, text in quotes.items())
