"""Holds the result of `explain`, and gives it as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tracemark.debugging import text
from tracemark.debugging.attribution import held_fx_nodes, main_operations, main_origin, main_origins
from tracemark.debugging.selection import picks_origin
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.locations import Origin, Position, SourceLocation
from tracemark.debuginfo.records import OperationRecord

Role = Literal["node", "tensor", "operand", "fx node", "kernel", "inserted kernel", "mention", "line", "module", "part"]

_MOST_IN_FULL = 12
_MOST_ORIGINS = 8
_MOST_NAMED = 6
_HEADINGS: dict[Role, str] = {
    "tensor": "the tensor {name} is a result of {count}",
    "operand": "the tensor {name} is read by {count}",
    "fx node": "the FX node {name} became {count}",
    "kernel": "the {kind} kernel {name} replaced {count}",
    "inserted kernel": "the {kind} kernel {name} was inserted for {count}",
    "mention": "the text names {count}",
    "line": "{name} became {count}",
    "module": "the module {name} became {count}",
    "part": "the part {name} has {count}",
}


@dataclass(frozen=True, slots=True)
class Match:
    """One thing that the query names, in one part."""

    role: Role
    name: str
    part: str
    operations: tuple[OperationRecord, ...]
    folded: tuple[OperationRecord, ...] = ()
    """For a kernel, the ops that made its constant operands and were folded away."""
    kernel_kind: str = ""
    note: str = ""


@dataclass(frozen=True, slots=True)
class Explanation(text.Printed):
    """The result of `explain`: the ops that a query names. It prints them with their source."""

    query: str
    """The text that was looked up."""
    matches: tuple[Match, ...]
    """What the query names in each graph. A match has a `role`, such as `"node"` or `"line"`, and `operations`."""
    _sources: Sources = field(repr=False, compare=False)
    _names_parts: bool = field(repr=False, compare=False)

    @property
    def operations(self) -> tuple[OperationRecord, ...]:
        """The records of the ops in all the matches, each once."""
        found = {(match.part, op.op_id): op for match in self.matches for op in match.operations}
        return tuple(found.values())

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""
        matches = [
            {key: getattr(match, key) for key in ("role", "name", "part", "kernel_kind", "note")}
            | {key: list(map(text.operation_json, getattr(match, key))) for key in ("operations", "folded")}
            for match in self.matches
        ]
        return {"query": self.query, "matches": matches}

    def __str__(self) -> str:
        return "\n\n".join(text.as_text(self._describe(match)).strip("\n") for match in self.matches)

    def _describe(self, match: Match) -> Iterator[str]:
        operations = match.operations
        if self._names_parts:
            yield f"in {match.part}:"
        if heading := _HEADINGS.get(match.role):
            yield heading.format(name=match.name, kind=match.kernel_kind, count=text.counted(len(operations), "op"))
        if match.note:
            yield f"({match.note})"
        if match.folded:
            yield f"its constants come from {_named(match.folded)}"
        if match.role in ("line", "module", "part") or len(operations) > _MOST_IN_FULL:
            yield from _table(match)
            return
        printer, first = _StackPrinter(self._sources), main_operations(match.kernel_kind, operations)
        for op in sorted(operations, key=lambda op: op not in first):
            title = f"{op.name}: {text.with_inner_kernel(op.kind, op)} -> {', '.join(op.outputs)}"
            yield from ("", title, *_note_lines(op), *printer.origins(op))


def _named(operations: Sequence[OperationRecord]) -> str:
    more = len(operations) - _MOST_NAMED
    return ", ".join(op.name for op in operations[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _table(match: Match) -> Iterator[str]:
    def row(op: OperationRecord) -> tuple[str, ...]:
        if (origin := _origin_shown(op, match)) is None:
            return op.name, op.kind, "", "", ""
        place = str(origin.source_location or "(no trace)")
        return op.name, text.with_inner_kernel(op.kind, op), origin.torch_op, place, origin.module_path

    return (f"  {line}" for line in text.columns(map(row, match.operations)))


def _origin_shown(op: OperationRecord, match: Match) -> Origin | None:
    """Return the op's main origin. Of layers that share it equally, as in a packed product, prefer the one queried."""
    is_shared = match.role in ("line", "module") and not held_fx_nodes(op)
    asked = (origin for origin in main_origins(op) if is_shared and picks_origin(match.name, op, origin))
    return next(asked, main_origin(op))


def _note_lines(op: OperationRecord) -> Iterator[str]:
    notes = {"passes": "none"} | text.operation_notes(op)
    return (f"  {key.replace('_', ' ')}: {note}" for key, note in notes.items())


class _StackPrinter:
    """Prints each call stack only as far as where it joins one that was printed before."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._printed: set[tuple[SourceLocation, ...]] = set()

    def origins(self, op: OperationRecord) -> Iterator[str]:
        first, main = main_origin(op), main_origins(op)
        for origin in sorted(op.origins, key=lambda origin: (origin is not first, origin not in main))[:_MOST_ORIGINS]:
            yield from self._origin(origin)
        if len(op.origins) > _MOST_ORIGINS:
            yield f"  and from {len(op.origins) - _MOST_ORIGINS} more, which --json lists"

    def _origin(self, origin: Origin) -> Iterator[str]:
        owner = origin.module_class.rpartition(".")[2]
        module = (origin.module_path or "the root module") + (f" ({owner})" if owner else "")
        relation = "derived from" if origin.position == Position.DERIVED else "from"
        yield f"  {relation} {origin.torch_op} in {module}"
        if origin.source_location is None:
            yield f"    no trace; its FX node is {origin.fx_node}"
            return
        # The frames inside torch only repeat what the op's name says.
        stack = origin.call_stack[origin.call_stack.index(origin.source_location) :]
        tails = [stack[depth:] for depth in range(len(stack))]
        fresh = sum(tail not in self._printed for tail in tails)
        self._printed.update(tails)
        yield from text.render_stack(stack[:fresh], self._sources, "    ")
        if fresh < len(stack):
            yield f"    {stack[fresh]}, and on as above"
