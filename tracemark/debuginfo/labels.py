"""Spells the labels that say which value of the exported FX graph a tensor holds.

"add_3" is a node's result, and "split:2" is one of several. A part that several steps run holds other values each time.
So there a label may end in the run that it is true of: "add_3@main#2" is for the second run by the entry point "main".

A tensor may hold only a *window* of a value. "add_3[1,-2]" has, along axis 1, the positions from the last but one on.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

_WINDOW = re.compile(r"\[([0-9]{1,2}),(-?[0-9]{1,18})\]")


def fx_node_of(label: str) -> str:
    return without_window(without_run(label)).partition(":")[0]


def with_window(label: str, axis: int, start: int) -> str:
    """Add a window to a label. The tensor's own shape tells how many positions it has."""
    plain, at, run = label.partition("@")
    return f"{plain}[{axis},{start}]{at}{run}"


def without_window(label: str) -> str:
    return _WINDOW.sub("", label)


def windows_of(label: str) -> list[tuple[int, int]]:
    """Return the axis and the start of each window that a label has."""
    return [(int(axis), int(start)) for axis, start in _WINDOW.findall(label)]


def without_run(label: str) -> str:
    return label.partition("@")[0]


def with_run(label: str, run: str) -> str:
    return f"{label}@{run}"


def labels_in_run(labels: Iterable[str], run: str) -> list[str]:
    """Return the labels that are true of one run, without its name."""
    return [plain for plain, _, own in (label.partition("@") for label in labels) if own in ("", run)]


def run_names(entry_point: str, parts: Iterable[str]) -> Iterator[str]:
    """Yield the name of each of an entry point's runs, given the part that each of its steps runs."""
    counts: Counter[str] = Counter()
    for part in parts:
        counts[part] += 1
        yield f"{entry_point}#{counts[part]}"
