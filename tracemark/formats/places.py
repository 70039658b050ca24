"""How users name a place in the source, and a module."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

from tracemark.debuginfo.locations import SourceLocation

_LINES = re.compile(r"(?P<file>.+?):(?P<first>\d{1,9})(?:-(?P<last>\d{1,9})|:(?P<column>\d{1,9}))?:?")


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


def is_within(module_path: str, pattern: str) -> bool:
    """Whether a path or a glob names the module or one around it. The root's path is ""."""
    inside = f"{module_path}."
    return not pattern or inside.startswith(f"{pattern}.") or fnmatchcase(inside, f"{pattern}.*")
