"""Picks records by source line, by module and by kind. Every command's filters mean what they mean here."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

from tracemark.errors import UsageError
from tracemark.formats.locations import SourceLocation
from tracemark.formats.records import OperationRecord

_LINES = re.compile(r"(?P<file>.+?):(?P<first>\d{1,9})(?:-(?P<last>\d{1,9})|:(?P<column>\d{1,9}))?:?")

_Test = Callable[[OperationRecord], bool]


@dataclass(frozen=True, slots=True)
class Place:
    """A whole file when `lines` is None."""

    file_name: str
    lines: range | None = None
    column: int = 0

    @staticmethod
    def parse(text: str) -> "Place | None":
        """Reads `file.py`, `file.py:42`, `file.py:42:7` and `file.py:40-50`."""
        if found := _LINES.fullmatch(text):
            first, last = int(found["first"]), int(found["last"] or found["first"])
            return Place(found["file"], range(first, last + 1), int(found["column"] or 0))
        return Place(text) if text.endswith(".py") else None

    def covers(self, frame: SourceLocation) -> bool:
        if not same_file(self.file_name, frame.file_name):
            return False
        if self.lines is None:
            return True
        last = max(frame.line, frame.end_line)
        if self.column and frame.end_column:
            return (frame.line, frame.column) <= (self.lines.start, self.column) < (last, frame.end_column)
        return max(frame.line, self.lines.start) < min(last + 1, self.lines.stop)


@cache
def same_file(one: str, other: str) -> bool:
    """Whether either path ends with the other, in whole components."""
    ours, theirs = (PurePosixPath(path.replace("\\", "/")).parts for path in (one, other))
    shared = min(len(ours), len(theirs))
    return shared > 0 and ours[-shared:] == theirs[-shared:]


def select(operations: Iterable[OperationRecord], *queries: str) -> list[OperationRecord]:
    """The ops that any query picks, whether it is a place, a module or a kind."""
    tests = [test for query in queries for test in _readings(query)]
    return [op for op in operations if any(test(op) for test in tests)]


def narrow(
    operations: Iterable[OperationRecord],
    *,
    lines: Sequence[str] = (),
    modules: Sequence[str] = (),
    kinds: Sequence[str] = (),
) -> list[OperationRecord]:
    """The ops at any of the lines, and in any of the modules, and of any of the kinds. An empty filter passes all."""
    filters = [
        [make(query) for query in ([queries] if isinstance(queries, str) else queries)]
        for make, queries in ((_at_place, lines), (_in_module, modules), (_of_kind, kinds))
        if queries
    ]
    return [op for op in operations if all(any(test(op) for test in tests) for tests in filters)]


def _readings(query: str) -> list[_Test]:
    return [_in_module(query), _of_kind(query), *([_at_place(query)] if Place.parse(query) else [])]


def _at_place(query: str) -> _Test:
    """Any frame of a call stack counts, so the line that calls a layer selects all that the layer does."""
    if (place := Place.parse(query)) is None:
        raise UsageError(f"{query!r} is not a place in the source, such as model.py:42 or model.py:40-50")
    return lambda op: any(place.covers(frame) for origin in op.origins for frame in origin.call_stack)


def _in_module(pattern: str) -> _Test:
    """A path or a glob, with its submodules. The root's path is ""."""

    @cache
    def holds(path: str) -> bool:
        inside = f"{path}."
        return not pattern or inside.startswith(f"{pattern}.") or fnmatchcase(inside, f"{pattern}.*")

    return lambda op: any(holds(origin.module_path) for origin in op.origins)


def _of_kind(pattern: str) -> _Test:
    """The node's kind in any case, or a torch op such as aten.linear. Either may be a glob."""

    def from_torch_op(op: OperationRecord) -> bool:
        return "." in pattern and any(fnmatchcase(f"{one.torch_op}.", f"{pattern}.*") for one in op.origins)

    return lambda op: fnmatchcase(op.kind.lower(), pattern.lower()) or from_torch_op(op)
