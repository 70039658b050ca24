"""Spells the labels that say which value of the exported FX graph a tensor holds.

"add_3" is a node's result, and "split:2" is one of several. A part that several steps run holds other values each time.
So there a label may end in the run that it is true of: "add_3@main#2" is for the second run by the entry point "main".
"""

from collections import Counter
from collections.abc import Iterable, Iterator


def fx_node_of(label: str) -> str:
    return without_run(label).partition(":")[0]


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
