"""Describes where an op came from, and parses the places in the source that users name."""

import re
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

_LINES = re.compile(r"(?P<file>.+?):(?P<first>\d{1,9})(?:-(?P<last>\d{1,9})|:(?P<column>\d{1,9}))?:?")


@dataclass(frozen=True, slots=True)
class SourceLocation:
    """A range of text in a source file, such as one expression, and the `function` that contains it.

    Lines and columns count from 1, `end_column` is exclusive, and 0 means unknown. Columns count characters.
    """

    file_name: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file_name}:{self.line}" + (f":{self.column}" if self.column else "")


class Position(StrEnum):
    """How precisely the call stack of an `Origin` points at its op."""

    EXACT = "exact"
    """The stack ends at the exact range of the expression."""
    LINE = "line"
    """The stack ends at the right line."""
    DERIVED = "derived"
    """The stack is that of another op, which this one serves, as shape arithmetic does."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The PyTorch operation that a node came from: one node of the graph that `torch.export` made.

    `torch_op` is the operator, such as `aten.linear.default`, and `fx_node` is the name of its node. `module_path` and
    `module_class` identify the module that ran it, and the root module's path is `""`. `call_stack` starts at the
    innermost frame, and `position` says how precise that frame is.
    """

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
        """The innermost frame outside torch, or inside it when there is no other. `None` if there is no stack."""
        return innermost_location(self.call_stack)

    def __str__(self) -> str:
        where = self.source_location or f"FX node {self.fx_node}"
        module = self.module_path or self.module_class.rpartition(".")[2]
        return f"{where} ({self.torch_op}{f' in {module}' if module else ''})"


@dataclass(frozen=True, slots=True)
class Refusal:
    """An operation that cannot be converted: its `origin` in the PyTorch source, and the `reason`."""

    origin: Origin
    reason: str
    source_line: str = ""
    """The text of the origin's line, if the file that was exported is at hand."""
    is_bug: bool = False
    """Whether Tracemark failed on an op that it is meant to convert."""


@dataclass(frozen=True, slots=True)
class Place:
    """A file, some of its lines or one position, as a user names it. With `lines` None, it is the whole file."""

    file_name: str
    lines: range | None = None
    column: int = 0

    @staticmethod
    def parse(text: str) -> "Place | None":
        """Parse `file.py`, `file.py:42`, `file.py:42:7` or `file.py:40-50`. Return None for anything else."""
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


def innermost_location(stack: tuple[SourceLocation, ...]) -> SourceLocation | None:
    """Return the innermost frame outside torch, or the innermost one if all are inside."""
    outside = (frame for frame in stack if not frame.file_name.startswith("torch/"))
    return next(outside, stack[0] if stack else None)


def derived_from(origin: Origin) -> Origin:
    """Return the origin for an op that only serves another, such as its shape arithmetic."""
    return Origin(
        origin.torch_op, origin.fx_node, origin.module_path, origin.module_class, origin.call_stack, Position.DERIVED
    )


@cache
def same_file(one: str, other: str) -> bool:
    """Return whether either path ends with the other, in whole components."""
    ours, theirs = (PurePosixPath(path.replace("\\", "/")).parts for path in (one, other))
    shared = min(len(ours), len(theirs))
    return shared > 0 and ours[-shared:] == theirs[-shared:]


def is_within(module_path: str, pattern: str) -> bool:
    """Return whether a path or a glob names the module or one around it. The root's path is ""."""
    inside = f"{module_path}."
    return not pattern or inside.startswith(f"{pattern}.") or fnmatchcase(inside, f"{pattern}.*")
