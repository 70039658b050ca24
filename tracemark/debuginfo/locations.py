"""Where an op came from. The compiler and the debug records share these types."""

from dataclasses import dataclass
from enum import StrEnum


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
