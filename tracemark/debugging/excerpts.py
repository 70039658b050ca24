"""Shows source text with an expression underlined."""

import unicodedata
from collections.abc import Iterator, Sequence

from tracemark.debugging.sources import Sources
from tracemark.debugging.text import shown
from tracemark.debuginfo.locations import Origin, SourceLocation

_MOST_LINES = 6


def render_stack(call_stack: Sequence[SourceLocation], sources: Sources, indent: str = "") -> list[str]:
    """Each frame, innermost first, over its underlined expression, of which callers show only the first line."""
    lines, warned = [], set()
    for depth, frame in enumerate(call_stack):
        lines.append(f"{frame} in {frame.function}" if frame.function else str(frame))
        lines.extend(f"  {line}" for line in _underlined(frame, sources, 1 if depth else _MOST_LINES))
        if (caveat := sources[frame.file_name].caveat) and frame.file_name not in warned:
            warned.add(frame.file_name)
            lines.append(f"  ({caveat})")
    return [indent + shown(line) for line in lines]


def render_origin(origin: Origin, sources: Sources) -> list[str]:
    """Its call stack without torch's own frames, unless there are no others."""
    outside = [frame for frame in origin.call_stack if not frame.file_name.startswith("torch/")]
    return render_stack(outside or origin.call_stack[:1], sources)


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
            yield f"{'':{digits}} | {' ' * _width(text[margin:start])}{'^' * _width(text[start:end])}"
    if len(texts) > 1 and last > numbers[-1]:
        yield f"{'':{digits}} | ... to line {last}"


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())


def _width(text: str) -> int:
    """In terminal cells."""
    spacing = (one for one in shown(text) if not unicodedata.combining(one))
    return sum(2 if unicodedata.east_asian_width(one) in "WF" else 1 for one in spacing)
