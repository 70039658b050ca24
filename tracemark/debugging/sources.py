"""Finds the source text behind records. A file is shown only if it is the one that was converted."""

import ast
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tracemark.debuginfo.locations import SourceLocation
from tracemark.debuginfo.source_files import SourceFile, files_named, text_digest
from tracemark.errors import UsageError
from tracemark.formats.debug_table import DebugTable
from tracemark.support.files import PathLike, path_text
from tracemark.support.input_files import overwriting_error

# MERGED Checks the paths that a debugging call is given.


def path_list(given: PathLike | Iterable[PathLike] | None, argument: str) -> list[str]:
    """One path counts as a list of one, and not of its letters."""
    if isinstance(given, str | os.PathLike):
        return [path_text(given)]
    if given is not None and not isinstance(given, Iterable):
        raise UsageError(f"{argument} takes a path or a list of paths, not {type(given).__name__}")
    return list(map(path_text, given or ()))


def refuse_overwriting(output: PathLike, *read: object) -> None:
    """Those of `read` that are paths must survive, with all that is in a folder and an ONNX file's external data."""
    target = Path(path_text(output)).resolve()
    for path in (os.fspath(one) for one in read if isinstance(one, str | os.PathLike)):
        if target.is_relative_to(Path(path).resolve()) or target == Path(f"{path}.data").resolve():
            raise overwriting_error(output, path)


# MERGED The source text behind records. A file is shown only if it is the one that was converted.


class Availability(StrEnum):
    MATCHING = "matching"
    EMBEDDED = "embedded"
    UNVERIFIED = "unverified"
    CHANGED = "changed"
    MISSING = "missing"


_CAVEATS = {
    Availability.EMBEDDED: "only the lines embedded in the artifact are at hand",
    Availability.UNVERIFIED: "the artifact has no digest to tell the file from others of its name, so it is not shown",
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
            if not recorded.sha256 and not recorded.lines:
                return SourceText(Availability.UNVERIFIED, {})
            numbered = dict(enumerate(lines, 1))
            if text_digest(lines) == recorded.sha256 if recorded.sha256 else _quotes_hold(recorded.lines, numbered):
                return SourceText(Availability.MATCHING, numbered)
            has_changed = True
        without_lines = Availability.CHANGED if has_changed else Availability.MISSING
        return SourceText(Availability.EMBEDDED if recorded.lines else without_lines, recorded.lines, has_changed)


def change_notes(texts: Mapping[str, SourceText]) -> list[str]:
    """For a result that gives line numbers, which would mislead in a file that has changed."""
    return [f"{name} has changed since the conversion" for name, text in texts.items() if text.has_changed]


def lines_of_functions(text: SourceText, frames: Iterable[SourceLocation]) -> dict[int, str]:
    """The part of a file that is behind the frames: the function that each is in, without its decorators.

    A frame at the top of a module or a cell, or in a lambda, gives only the lines of its own expression.
    """
    functions = _functions(text.lines) if text.availability is Availability.MATCHING else {}
    spans = set()
    for frame in frames:
        around = [span for span in functions.get(frame.function, ()) if frame.line in span]
        spans.add(min(around, key=len, default=range(frame.line, max(frame.line, frame.end_line) + 1)))
    return {number: line for number, line in text.lines.items() if any(number in span for span in spans)}


def _functions(lines: Mapping[int, str]) -> dict[str, list[range]]:
    """The lines of each function, by its name. A file that this Python cannot parse has none."""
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


def _tails(name: str) -> list[str]:
    """Another exporter's paths are absolute. They are never opened, but what they end with is looked for."""
    root, *steps = name.split("/")
    return ["/".join(steps[start:]) for start in range(len(steps))] if not root or root.endswith(":") else [name]


def _quotes_hold(quotes: Mapping[int, str], lines: Mapping[int, str]) -> bool:
    """Another exporter's traces have no digest, but they quote each line that they name."""
    return all(lines.get(number, "").strip() == text for number, text in quotes.items())
