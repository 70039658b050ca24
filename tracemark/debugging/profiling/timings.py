"""Where a model's time went, as data, as text and as JSON."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tracemark.debugging.text import as_text, counted, note_lines, place_text
from tracemark.formats.artifact import Artifact
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.json_files import DocumentFormat
from tracemark.support.limits import LARGEST_REPORT

_FORMAT = DocumentFormat(
    "profile",
    1,
    "the output of `tracemark profile --json`",
    ("seconds", "attributed", "seconds_by_kind"),
    LARGEST_REPORT,
    ("artifact_digest",),
)
_LONGEST_SOURCE_TEXT = 70


@dataclass(frozen=True, slots=True)
class KernelTime:
    """A kernel that the engine ran, which may stand for several ops."""

    part: str
    name: str
    kind: str
    seconds: float
    shares: tuple[tuple[int, float], ...]
    """The id of each op that the kernel replaced, with the fraction of its time that the op is charged."""


@dataclass(frozen=True, slots=True)
class LineTime:
    """The time charged to a source line, without that of the functions it calls."""

    file_name: str
    line: int
    seconds: float
    text: str
    """Empty unless the source that was converted is at hand."""

    @property
    def place(self) -> str:
        return place_text(self.file_name, self.line)


@dataclass(frozen=True, slots=True)
class ModuleTime:
    path: str
    seconds: float
    """With its submodules."""
    own_seconds: float


@dataclass(frozen=True, slots=True)
class Profile:
    """Each time is that of one run, and each table starts with the slowest. No time is counted twice."""

    runs: int
    kernels: tuple[KernelTime, ...]
    lines: tuple[LineTime, ...]
    modules: tuple[ModuleTime, ...]
    records_digest: str
    """Of the names of the artifact's ops."""
    notes: tuple[str, ...] = ()
    artifact_digest: str = ""
    """Of the artifact's graphs and weights, by which `report` refuses the profile of another. Old files lack it."""

    @property
    def seconds(self) -> float:
        """In kernels, which leaves out the engine's work between them."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def attributed(self) -> float:
        """The fraction of `seconds` that was traced to ops."""
        return sum(kernel.seconds for kernel in self.kernels if kernel.shares) / self.seconds if self.seconds else 1.0

    @property
    def seconds_by_op(self) -> dict[tuple[str, int], float]:
        """By part and op id."""
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for kernel in self.kernels:
            for op_id, share in kernel.shares:
                totals[kernel.part, op_id] += kernel.seconds * share
        return dict(totals)

    @property
    def seconds_by_kind(self) -> dict[str, float]:
        """By the kind of kernel that ran."""
        totals: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            totals[kernel.kind] += kernel.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def to_json(self) -> dict[str, Any]:
        totals = {"seconds": self.seconds, "attributed": self.attributed, "seconds_by_kind": self.seconds_by_kind}
        return _FORMAT.encode(totals | asdict(self))

    def text(self, top: int = 10) -> str:
        """With the `top` slowest rows of each table."""
        return as_text(self._describe(top))

    def __str__(self) -> str:
        return self.text()

    def _describe(self, top: int) -> Iterator[str]:
        yield (
            f"{self.seconds * 1000:.3f} ms a run in {counted(len(self.kernels), 'kernel')}, "
            f"over {counted(self.runs, 'run')}; {self.attributed:.1%} attributed"
        )
        yield from note_lines(self.notes)
        width = max((len(one.place) for one in self.lines[:top]), default=0)
        lines = [(one.seconds, f"{one.place:{width}}  {_shortened(one.text)}".rstrip()) for one in self.lines]
        yield from self._table("source line", lines, top)
        yield from self._table("module, with its submodules", _module_rows(self.modules), top)
        yield from self._table("op kind", [(seconds, kind) for kind, seconds in self.seconds_by_kind.items()], top)
        lost = [(one.seconds, f"{one.name} ({one.kind})") for one in self.kernels if not one.shares]
        yield from self._table("kernel that could not be traced", lost, top)

    def _table(self, title: str, rows: Sequence[tuple[float, str]], top: int) -> Iterator[str]:
        if rows:
            yield from ("", f"{'ms':>10}  {'share':>6}  {title}")
        for seconds, label in rows[:top]:
            yield f"{seconds * 1000:10.3f}  {seconds / (self.seconds or 1):6.1%}  {label}"
        if len(rows) > top:
            yield f"{'':20}and {len(rows) - top} more"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SOURCE_TEXT else text[: _LONGEST_SOURCE_TEXT - 3] + "..."


def _module_rows(modules: Sequence[ModuleTime]) -> list[tuple[float, str]]:
    """Leaves out a module that only wraps one other."""
    wrappers = {(one.path.rpartition(".")[0], one.seconds) for one in modules if one.path}
    return [(one.seconds, one.path or "(root)") for one in modules if (one.path, one.seconds) not in wrappers]


def records_digest(artifact: Artifact) -> str:
    """The same for artifacts whose op ids mean the same."""
    names = {part: [op.name for op in record.operations] for part, record in artifact.records().items()}
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def read_profile(path: PathLike) -> Profile:
    """Reads what `tracemark profile --json` printed."""
    profile = _FORMAT.decode(Profile, map_file(path), path_text(path))
    figures = [one.seconds for rows in (profile.kernels, profile.lines, profile.modules) for one in rows]
    figures += [share for kernel in profile.kernels for _, share in kernel.shares]
    if not math.isfinite(sum(map(abs, figures))):
        raise _FORMAT.refusal(path_text(path), "a time is not finite")
    return profile
