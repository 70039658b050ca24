"""Holds the result of `diff`, and gives it as text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tracemark.debugging.diffing.verdicts import GateCheck, describe_checks
from tracemark.debugging.text import Printed, as_text, counted, fold_repeats, note_lines, place_text, tally
from tracemark.debuginfo.locations import SourceLocation

Subject = Literal["interface", "op", "weight"]
Action = Literal["added", "removed", "changed"]

_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_OWN_PATH = "{module}"


@dataclass(frozen=True, slots=True)
class Site:
    """An op of one of the two artifacts."""

    part: str
    op_id: int
    name: str
    module_path: str
    source_location: SourceLocation | None
    text: str
    """The text of the op's line, which is empty unless the source that was converted is at hand."""
    call_stack: tuple[SourceLocation, ...] = ()


@dataclass(frozen=True, slots=True)
class Drift:
    """How far the values of a weight moved."""

    values: int
    changed: int
    not_finite: int
    """How many changed to or from NaN or an infinity. The figures below leave them out."""
    largest: float
    relative: float | None
    """The norm of the change over that of the old weight. None when that was all zeros."""

    def __str__(self) -> str:
        relative = f" ({self.relative:.2g} of the norm)" if self.relative else ""
        lost = f", {self.not_finite:,} to or from NaN or infinity" if self.not_finite else ""
        changed = f"{self.changed:,} of {counted(self.values, 'value')} changed"
        return f"{changed}, by up to {self.largest:.3g}{relative}{lost}"


@dataclass(frozen=True, slots=True)
class Change:
    """One difference. An op, or a weight that an op reads, has a site on each side that has it."""

    entrypoint: str
    """The entry point's name, which is empty for what belongs to the whole artifact, such as a state."""
    subject: Subject
    action: Action
    name: str
    """The op's kind, the weight's name, or the piece of the interface."""
    details: tuple[str, ...] = ()
    old: Site | None = None
    new: Site | None = None
    drift: Drift | None = None

    def __str__(self) -> str:
        details = "; ".join([*self.details, *([str(self.drift)] if self.drift else [])])
        name = f"weight {self.name}" if self.subject == "weight" else self.name
        return f"{_MARKS[self.action]} {name}" + (f": {details}" if details else "")


@dataclass(frozen=True, slots=True)
class Difference(Printed):
    """The result of `diff`: what changed between two artifacts."""

    old: str
    """The path of the earlier artifact."""
    new: str
    """The path of the later artifact."""
    changes: tuple[Change, ...]
    """The changes. Each has a `subject` (interface, op or weight), an `action`, a `name` and `details`."""
    notes: tuple[str, ...] = ()
    """Remarks on what could not be compared or quoted."""
    checks: tuple[GateCheck, ...] = ()
    """The gate's checks, if any were asked for. Each has a `name`, `passed`, a `summary` and its `culprits`."""

    @property
    def failed(self) -> bool:
        """Whether one of the gate's checks failed."""
        return not all(check.passed for check in self.checks)

    @property
    def differs(self) -> bool:
        """Whether anything changed."""
        return bool(self.changes)

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""
        return {"differs": self.differs, "failed": self.failed, **asdict(self)}

    def __str__(self) -> str:
        gate = ["", *describe_checks(self.checks)] if self.checks else []
        return as_text([*self._describe(), *note_lines(self.notes), *gate])

    def _describe(self) -> Iterator[str]:
        if not self.changes:
            yield f"{self.old} and {self.new} have the same interface, ops and weights"
            return
        yield from (f"--- {self.old}", f"+++ {self.new}")
        for name in dict.fromkeys(change.entrypoint for change in self.changes):
            changes = [change for change in self.changes if change.entrypoint == name]
            yield from ("", f"entry point {name}" if name else "whole artifact")
            yield from (f"  {change}" for change in changes if not (change.old or change.new))
            for path, lines in _folded(_by_module(changes)).items():
                yield f"  {path or '(root)'}"
                yield from lines
        counts = Counter((change.subject, change.action) for change in self.changes)
        nouns = {"interface": "interface item", "op": "op", "weight": "weight"}
        yield ""
        yield ", ".join(f"{counted(n, nouns[subject])} {action}" for (subject, action), n in sorted(counts.items()))


def _folded(modules: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Merge the layers that changed alike, although each one's weights are named after it."""

    def respelled(lines: Sequence[str], old: str, new: str) -> list[str]:
        return [line.replace(f" weight {old}.", f" weight {new}.") for line in lines]

    folded = fold_repeats({path: respelled(lines, path, _OWN_PATH) for path, lines in modules.items()})
    return {path: respelled(lines, _OWN_PATH, path) for path, lines in folded.items()}


def _by_module(changes: Sequence[Change]) -> dict[str, list[str]]:
    """Group changes by module and line: a removed op's line in the old source, and any other's in the new."""
    kept = {(_place(change.new), change.new.text) for change in changes if change.new and change.new.text}
    modules: dict[str, dict[str, list[Change]]] = {}
    for change in changes:
        if site := change.new or change.old:
            is_old = not change.new and (_place(site), site.text) not in kept
            heading = f"    {_place(site)}{' (old)' * is_old}  {site.text}".rstrip()
            modules.setdefault(site.module_path, {}).setdefault(heading, []).append(change)
    return {
        path: [line for heading, found in places.items() for line in (heading, *tally(f"      {one}" for one in found))]
        for path, places in modules.items()
    }


def _place(site: Site) -> str:
    at = site.source_location
    return place_text(at.file_name, at.line) if at else place_text("", 0)
