"""Formats what the debugger's results have in common: figures, source excerpts and the records of ops."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Protocol

from tracemark.debugging.attribution import working_kind
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.locations import Origin, SourceLocation
from tracemark.debuginfo.records import OperationRecord
from tracemark.support.terminal import escaped

_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_MOST_LINES = 6
_MOST_DIGITS = 9
_LONGEST_SOURCE_TEXT = 70
_NARROWEST_FIGURE = 6
_FOR_TOOLS_ONLY = ("", "fx_values", "floats")


class SourceLine(Protocol):
    @property
    def place(self) -> str: ...

    @property
    def text(self) -> str: ...


class Printed:
    """A result that a notebook displays as it prints, since the `repr` of one can run to megabytes."""

    __slots__ = ()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}


def as_text(lines: Iterable[str]) -> str:
    """Join lines, escaping the control characters that names or source text from an artifact may hold."""
    return "\n".join(map(_printable, lines))


def note_lines(notes: Iterable[str]) -> Iterator[str]:
    return (f"note: {note}" for note in notes)


def place_text(file_name: str, line: int) -> str:
    return f"{file_name}:{line}" if file_name else "(no trace)"


def columns(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def ranked_table(heading: Sequence[str], rows: Sequence[Sequence[str]], top: int) -> Iterator[str]:
    """Show the first `top` rows after an empty line, or nothing if there are none. Each is figures and then a label."""
    if not rows:
        return
    shown = [heading, *rows[:top]]
    widths = [max(_NARROWEST_FIGURE, *map(len, column)) + 2 for column in zip(*shown, strict=True)][:-1]
    yield ""
    yield from (f"{''.join(map(str.rjust, row, widths))}  {row[-1]}" for row in shown)
    if len(rows) > top:
        yield f"{'':{sum(widths)}}  and {len(rows) - top} more"


def source_labels(lines: Sequence[SourceLine], top: int) -> list[str]:
    """Return the place of each line and the start of its text. The first `top` of them are aligned."""

    def shortened(text: str) -> str:
        return text if len(text) <= _LONGEST_SOURCE_TEXT else text[: _LONGEST_SOURCE_TEXT - 3] + "..."

    width = max((len(one.place) for one in lines[:top]), default=0)
    return [f"{one.place:{width}}  {shortened(one.text)}".rstrip() for one in lines]


def fold_repeats(sections: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """Merge modules with equal text, whose paths differ only in their first index, as "layers.{0-5}"."""
    alike: dict[tuple[str, str, tuple[str, ...]], list[int]] = {}
    for path, lines in sections.items():
        head, *rest = _INDEX.split(path, maxsplit=1)
        alike.setdefault((head, rest[1] if rest else "", tuple(lines)), []).extend(map(int, rest[:1]))
    return {head + _ranges(indexes) + tail: lines for (head, tail, lines), indexes in alike.items()}


def tally(texts: Iterable[str]) -> list[str]:
    """Return each text once, with its count if it repeats, as in "MatMul x3"."""
    return [f"{text} x{count}" if count > 1 else text for text, count in Counter(texts).items()]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def told_apart(figure: float, limit: float, spec: str = ".2g") -> tuple[str, str]:
    """Format a figure and its limit, with more digits if a figure that is over the limit would look equal to it."""
    start, _, end = spec.partition(".")
    for digits in range(int(end[:-1]), _MOST_DIGITS + 1):
        shown, bound = (format(one, f"{start}.{digits}{end[-1]}") for one in (figure, limit))
        if shown != bound or figure <= limit:
            break
    return shown, bound


def byte_size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def render_stack(
    call_stack: Sequence[SourceLocation], sources: Sources, indent: str = "", is_brief: bool = False
) -> list[str]:
    """Show each frame, innermost first, over its underlined expression. Callers show only their first line.

    With `is_brief`, callers in installed packages show only their place.
    """
    lines, warned = [], set()
    for depth, frame in enumerate(call_stack):
        lines.append(f"{frame} in {frame.function}" if frame.function else str(frame))
        if is_brief and depth and sources[frame.file_name].is_installed:
            continue
        lines.extend(f"  {line}" for line in _underlined(frame, sources, 1 if depth else _MOST_LINES))
        if (caveat := sources[frame.file_name].caveat) and frame.file_name not in warned:
            warned.add(frame.file_name)
            lines.append(f"  ({caveat})")
    return [indent + _printable(line) for line in lines]


def render_origin(origin: Origin, sources: Sources) -> list[str]:
    """Show an origin's call stack in brief, and without torch's own frames, unless it has no others."""
    outside = [frame for frame in origin.call_stack if not frame.file_name.startswith("torch/")]
    return render_stack(outside or origin.call_stack[:1], sources, is_brief=True)


def with_inner_kernel(label: str, op: OperationRecord) -> str:
    """Return `label`, the op's name or kind, and add the kernel inside the op if that is only a guard."""
    kind = working_kind(op)
    return label if kind == op.kind else f"{label} around {kind}"


def operation_notes(op: OperationRecord) -> dict[str, str]:
    """Return the op's metadata that is meant for people and is not empty. A precision is joined with its reason."""
    notes = {entry.key: entry.value.plain() for entry in op.metadatas if entry.key not in _FOR_TOOLS_ONLY}
    if reason := notes.pop("precision_reason", None):
        notes["precision"] = f"{notes.get('precision')}, as {reason}"
    texts = {key: ", ".join(map(str, value)) if isinstance(value, list) else str(value) for key, value in notes.items()}
    return {key: text for key, text in texts.items() if text}


def operation_json(op: OperationRecord) -> dict[str, object]:
    origins = [_fields(origin) | {"call_stack": list(map(_fields, origin.call_stack))} for origin in op.origins]
    return {
        "op_id": op.op_id,
        "name": op.name,
        "kind": op.kind,
        "outputs": op.outputs,
        "source_locations": list(map(_fields, op.source_locations)),
        "origins": origins,
        "metadata": {entry.key: entry.value.plain() for entry in op.metadatas},
    }


def _printable(line: str) -> str:
    return escaped(line.replace("\t", "    "))


def _ranges(indexes: Sequence[int]) -> str:
    runs = [[index for _, index in run] for _, run in groupby(enumerate(sorted(indexes)), lambda at: at[1] - at[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(indexes) > 1 else text


def _underlined(frame: SourceLocation, sources: Sources, most_lines: int) -> Iterator[str]:
    known, last = sources[frame.file_name].lines, max(frame.line, frame.end_line)
    numbers = range(frame.line, min(last + 1, frame.line + most_lines))
    texts = {number: known[number].rstrip() for number in numbers if number in known}
    margin = min((_indentation(text) for text in texts.values() if text), default=0)
    digits = len(str(numbers[-1]))
    for number, text in texts.items():
        yield f"{number:{digits}} | {text[margin:]}".rstrip()
        start = frame.column - 1 if number == frame.line else _indentation(text)
        # An export may know only where the expression starts.
        end = start + 1 if not frame.end_column else frame.end_column - 1 if number == last else len(text)
        if frame.column and text[start:end]:
            yield f"{'':{digits}} | {' ' * _terminal_width(text[margin:start])}{'^' * _terminal_width(text[start:end])}"
    if len(texts) > 1 and last > numbers[-1]:
        yield f"{'':{digits}} | ... to line {last}"


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())


def _terminal_width(text: str) -> int:
    spacing = (one for one in _printable(text) if not unicodedata.combining(one))
    return sum(2 if unicodedata.east_asian_width(one) in "WF" else 1 for one in spacing)


def _fields(record: Origin | SourceLocation) -> dict[str, object]:
    # This is many times faster than `dataclasses.asdict`, which copies each value.
    return {name: getattr(record, name) for name in record.__slots__}
