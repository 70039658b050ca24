"""The pieces that the text of every result is made of."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from tracemark.formats.escaping import escaped

_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")


def shown(line: str) -> str:
    return escaped(line.replace("\t", "    "))


def as_text(lines: Iterable[str]) -> str:
    """Joins lines that hold names or source text from an artifact."""
    return "\n".join(map(shown, lines))


def note_lines(notes: Iterable[str]) -> Iterator[str]:
    return (f"note: {note}" for note in notes)


def place_text(file_name: str, line: int) -> str:
    return f"{file_name}:{line}" if file_name else "(no trace)"


def columns(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def fold_repeats(sections: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """Modules with equal text, whose paths differ only in their first index, share a path such as "layers.{0-5}"."""
    alike: dict[tuple[str, str, tuple[str, ...]], list[int]] = {}
    for path, lines in sections.items():
        head, *rest = _INDEX.split(path, maxsplit=1)
        alike.setdefault((head, rest[1] if rest else "", tuple(lines)), []).extend(map(int, rest[:1]))
    return {head + _ranges(indexes) + tail: lines for (head, tail, lines), indexes in alike.items()}


def _ranges(indexes: Sequence[int]) -> str:
    runs = [[index for _, index in run] for _, run in groupby(enumerate(sorted(indexes)), lambda at: at[1] - at[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(indexes) > 1 else text


def tally(texts: Iterable[str]) -> list[str]:
    """Each text once, with how often it came if that is more than once."""
    return [f"{text} x{count}" if count > 1 else text for text, count in Counter(texts).items()]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
