"""Finds the source text behind records. A file is shown only if it is the one that was converted."""

import ast
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tracemark.debugging.reading import path_list
from tracemark.debuginfo.locations import SourceLocation
from tracemark.debuginfo.source_files import SourceFile, found_files, text_digest
from tracemark.errors import UsageError
from tracemark.formats.debug_table import DebugTable
from tracemark.support.files import PathLike


class Availability(StrEnum):
    MATCHING = "matching"
    EMBEDDED = "embedded"
    UNVERIFIED = "unverified"
    CHANGED = "changed"
    MISSING = "missing"


INSTALLED = frozenset({"site-packages", "dist-packages"})
"""The names of the folders that hold installed packages."""

_CAVEATS = {
    Availability.EMBEDDED: "only the lines embedded in the artifact are at hand",
    Availability.UNVERIFIED: "the artifact has no digest to tell the file from others of its name, so it is not shown",
    Availability.CHANGED: "the file has changed since the conversion, so it is not shown",
    Availability.MISSING: "the file is not on the import path or under a source root (--source-root)",
}


@dataclass(frozen=True, slots=True)
class SourceText:
    """The lines of a source file that can be shown, by number."""

    availability: Availability
    lines: Mapping[int, str]
    has_changed: bool = False
    path: Path | None = None
    """Where the file is, if it was found and is the one that was converted."""

    @property
    def is_installed(self) -> bool:
        return self.path is not None and not INSTALLED.isdisjoint(self.path.parts)

    @property
    def caveat(self) -> str | None:
        """The warning to show beside these lines, if any."""
        if self.has_changed and self.lines:
            return "the file has changed since the conversion, so only the lines embedded in the artifact are shown"
        return _CAVEATS.get(self.availability)


class Sources(dict[str, SourceText]):
    """The text of an artifact's source files by name. Each is looked for on first use."""

    def __init__(self, table: DebugTable, roots: Sequence[PathLike] = ()) -> None:
        self._recorded = table.sources
        self._roots = path_list(roots, "source_roots")
        if absent := [root for root in self._roots if not os.path.isdir(root)]:
            raise UsageError(f"the source root {absent[0]} is not a folder")

    def __missing__(self, name: str) -> SourceText:
        self[name] = self._find(name, self._recorded.get(name, SourceFile("")))
        return self[name]

    def line_text(self, name: str, line: int) -> str:
        """Return a line without its indentation, or "" if it cannot be shown."""
        return self[name].lines.get(line, "").strip()

    def _find(self, name: str, recorded: SourceFile) -> SourceText:
        has_changed = False
        for path, lines in (found for tail in _names_to_try(name) for found in found_files(tail, self._roots)):
            if not recorded.sha256 and not recorded.lines:
                return SourceText(Availability.UNVERIFIED, {})
            numbered = dict(enumerate(lines, 1))
            if text_digest(lines) == recorded.sha256 if recorded.sha256 else _matches_quotes(recorded.lines, numbered):
                return SourceText(Availability.MATCHING, numbered, path=path)
            has_changed = True
        without_lines = Availability.CHANGED if has_changed else Availability.MISSING
        return SourceText(Availability.EMBEDDED if recorded.lines else without_lines, recorded.lines, has_changed)


def change_notes(texts: Mapping[str, SourceText]) -> list[str]:
    """Return a note for each file that has changed, in which a result's line numbers would mislead."""
    return [f"{name} has changed since the conversion" for name, text in texts.items() if text.has_changed]


def lines_of_functions(text: SourceText, frames: Iterable[SourceLocation]) -> dict[int, str]:
    """Return the lines of the function that each frame is in, without its decorators.

    A frame at the top of a module or a cell, or in a lambda, gives only the lines of its own expression.
    """
    functions = _functions(text.lines) if text.availability is Availability.MATCHING else {}
    spans = set()
    for frame in frames:
        around = [span for span in functions.get(frame.function, ()) if frame.line in span]
        spans.add(min(around, key=len, default=range(frame.line, max(frame.line, frame.end_line) + 1)))
    return {number: line for number, line in text.lines.items() if any(number in span for span in spans)}


def _functions(lines: Mapping[int, str]) -> dict[str, list[range]]:
    """Return the line ranges of the functions of each name. A file that this Python cannot parse has none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("\n".join(lines.values()))
    except (SyntaxError, ValueError):
        return {}
    functions: dict[str, list[range]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            functions.setdefault(node.name, []).append(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return functions


def _names_to_try(name: str) -> list[str]:
    # Another exporter's paths are absolute. They are never opened, but what they end with is looked for.
    root, *steps = name.split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))] if not root or root.endswith(":") else [name]


def _matches_quotes(quotes: Mapping[int, str], lines: Mapping[int, str]) -> bool:
    # Another exporter's traces have no digest, but they quote each line that they name.
    return all(lines.get(number, "").strip() == text for number, text in quotes.items())
