"""Where an op came from, and how users name a place in the source or a module."""

import re
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

# MERGED Where an op came from. The compiler and the debug records share these types.


@dataclass(frozen=True, slots=True)
class SourceLocation:
    """A range of source text. Columns count characters from 1, `end_column` is exclusive, and 0 means unknown."""

    file_name: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file_name}:{self.line}" + (f":{self.column}" if self.column else "")


def innermost_location(stack: tuple[SourceLocation, ...]) -> SourceLocation | None:
    outside = (frame for frame in stack if not frame.file_name.startswith("torch/"))
    return next(outside, stack[0] if stack else None)


class Position(StrEnum):
    """How closely an origin's call stack points at the op."""

    EXACT = "exact"
    LINE = "line"
    DERIVED = "derived"


@dataclass(frozen=True, slots=True)
class Origin:
    """One node of the exported program. `call_stack` starts at the innermost frame; the root module's path is ""."""

    torch_op: str
    fx_node: str
    module_path: str
    module_class: str
    call_stack: tuple[SourceLocation, ...]
    position: Position

    def __hash__(self) -> int:
        # Origins are merged all the time, and the stack is slow to hash.
        return hash((self.fx_node, self.torch_op))

    @property
    def source_location(self) -> SourceLocation | None:
        """The innermost frame outside torch, or inside it when there is no other."""
        return innermost_location(self.call_stack)

    def __str__(self) -> str:
        where = self.source_location or f"FX node {self.fx_node}"
        module = self.module_path or self.module_class.rpartition(".")[2]
        return f"{where} ({self.torch_op}{f' in {module}' if module else ''})"


def derived_from(origin: Origin) -> Origin:
    """The origin of an op that only serves another, such as its shape arithmetic."""
    return Origin(
        origin.torch_op, origin.fx_node, origin.module_path, origin.module_class, origin.call_stack, Position.DERIVED
    )


@dataclass(frozen=True, slots=True)
class Refusal:
    """An op that cannot be converted, and why."""

    origin: Origin
    reason: str
    source_line: str = ""
    """The text of the origin's line, if the file that was exported is at hand."""
    is_bug: bool = False
    """Whether Tracemark failed on an op that it is meant to convert."""


# MERGED How users name a place in the source, and a module.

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
