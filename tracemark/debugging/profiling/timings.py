"""Holds the result of `profile`, and gives it as text and as JSON that can be read back."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tracemark.debugging.profiling.memory import Memory, byte_counts, describe_memory
from tracemark.debugging.text import as_text, byte_size, counted, note_lines, place_text, ranked_table, source_labels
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
    (
        *("artifact_digest", "memory", "entrypoint"),
        *("kernels.flops", "kernels.bytes_moved", "lines.flops", "lines.bytes_moved"),
    ),
)
WORK_HEADING = "MFLOP", "GFLOP/s", "moved", "GB/s"

_Row = tuple[float, *tuple[str, ...]]
"""Seconds, and the other cells of a row of a table."""


@dataclass(frozen=True, slots=True)
class KernelTime:
    """A kernel that the engine ran, which may stand for several ops."""

    part: str
    name: str
    kind: str
    seconds: float
    shares: tuple[tuple[int, float], ...]
    """The id of each op that the kernel replaced, with the fraction of its time that the op is charged."""
    flops: int | None = None
    """The arithmetic operations in one run, where a multiply and an add are two. None if the shapes are unknown."""
    bytes_moved: int | None = None
    """The bytes of operands that it reads and of results that it writes in one run. None if they are unknown."""


@dataclass(frozen=True, slots=True)
class LineTime:
    """The time charged to a source line, without that of the functions it calls."""

    file_name: str
    line: int
    seconds: float
    text: str
    """The line's text, which is empty unless the source that was converted is at hand."""
    flops: int | None = None
    bytes_moved: int | None = None

    @property
    def place(self) -> str:
        return place_text(self.file_name, self.line)

    def _work_cells(self) -> tuple[str, str, str, str]:
        """Return the line's arithmetic and its traffic as text, each followed by its rate."""

        def cells(count: int | None, spell: Callable[[int], str]) -> tuple[str, str]:
            if count is None:
                return "?", "?"
            return spell(count), f"{count / self.seconds / 1e9:.1f}" if self.seconds else ""

        return *cells(self.flops, lambda count: f"{count / 1e6:,.1f}"), *cells(self.bytes_moved, byte_size)


@dataclass(frozen=True, slots=True)
class ModuleTime:
    """The time charged to a module: `seconds` with its submodules, and `own_seconds` without them."""

    path: str
    seconds: float
    own_seconds: float


@dataclass(frozen=True, slots=True)
class Profile:
    """The result of `profile`. Times are for one run, none is counted twice, and tables start with the slowest."""

    runs: int
    """The number of runs that were counted."""
    kernels: tuple[KernelTime, ...]
    """The `seconds` of each kernel that the engine ran, with its `name` and `kind`."""
    lines: tuple[LineTime, ...]
    """The `seconds` of each source line, without the functions that it calls, with its `file_name` and `line`.

    Its `flops` and `bytes_moved` say how much work it did in that time. They are `None` where they are unknown.
    """
    modules: tuple[ModuleTime, ...]
    """The `seconds` of each module, with its `path` and the `own_seconds` spent outside its submodules."""
    records_digest: str
    """The digest of the names of the artifact's ops."""
    notes: tuple[str, ...] = ()
    """Remarks on how far the figures can be trusted."""
    artifact_digest: str = ""
    """The digest of the artifact, by which `report` refuses another's profile. It may be empty in an old file."""
    memory: Memory | None = None
    """The `peak` of live activations, the `lines` that hold it, and weights and state by module in `modules`.

    It is `None` for an old file, and for a recorded profile that lacks the shapes or has kernels that are unknown.
    """
    entrypoint: str = ""
    """The name of the entry point that was run. It is empty in an old file, and for a recorded profile of one part."""

    @property
    def seconds(self) -> float:
        """The time in all kernels, which leaves out the engine's work between them."""
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def attributed(self) -> float:
        """The fraction of `seconds` that was traced to ops."""
        return sum(kernel.seconds for kernel in self.kernels if kernel.shares) / self.seconds if self.seconds else 1.0

    @property
    def seconds_by_op(self) -> dict[tuple[str, int], float]:
        """The time charged to each op, by part and op id."""
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for kernel in self.kernels:
            for op_id, share in kernel.shares:
                totals[kernel.part, op_id] += kernel.seconds * share
        return dict(totals)

    @property
    def seconds_by_kind(self) -> dict[str, float]:
        """The time in each kind of kernel that ran."""
        totals: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            totals[kernel.kind] += kernel.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""
        totals = {"seconds": self.seconds, "attributed": self.attributed, "seconds_by_kind": self.seconds_by_kind}
        return _FORMAT.encode(totals | asdict(self))

    def text(self, top: int = 10) -> str:
        """Return the tables as text, with the `top` slowest rows of each."""
        return as_text(self._describe(top))

    def __str__(self) -> str:
        return self.text()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from tracemark.debugging.reporting.notebook import show_profile

        return show_profile(self)

    def _describe(self, top: int) -> Iterator[str]:
        kernels, runs = counted(len(self.kernels), "kernel"), counted(self.runs, "run")
        yield f"{self.seconds * 1000:.3f} ms a run in {kernels}, over {runs}; {self.attributed:.1%} attributed"
        yield from note_lines(self.notes)
        work = WORK_HEADING if any(one.bytes_moved is not None for one in self.lines) else ()
        labelled = zip(self.lines, source_labels(self.lines, top), strict=True)
        lines: list[_Row] = [
            (one.seconds, *one._work_cells(), label) if work else (one.seconds, label) for one, label in labelled
        ]
        yield from self._table((*work, "source line"), lines, top)
        yield from self._table(["module, with its submodules"], _module_rows(self.modules), top)
        yield from self._table(["op kind"], [(seconds, kind) for kind, seconds in self.seconds_by_kind.items()], top)
        lost = [(one.seconds, f"{one.name} ({one.kind})") for one in self.kernels if not one.shares]
        yield from self._table(["kernel that could not be traced"], lost, top)
        if self.memory:
            yield from describe_memory(self.memory, top)

    def _table(self, heading: Sequence[str], rows: Sequence[_Row], top: int) -> Iterator[str]:
        total = self.seconds or 1
        timed = [(f"{seconds * 1000:.3f}", f"{seconds / total:.1%}", *rest) for seconds, *rest in rows]
        return ranked_table(("ms", "share", *heading), timed, top)


def _module_rows(modules: Sequence[ModuleTime]) -> list[tuple[float, str]]:
    """Return a row for each module, except those that only wrap one other."""
    wrappers = {(one.path.rpartition(".")[0], one.seconds) for one in modules if one.path}
    return [(one.seconds, one.path or "(root)") for one in modules if (one.path, one.seconds) not in wrappers]


def records_digest(artifact: Artifact) -> str:
    """Digest the names of the ops, so that artifacts whose op ids mean the same have the same digest."""
    names = {part: [op.name for op in record.operations] for part, record in artifact.records().items()}
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def read_profile(path: PathLike) -> Profile:
    """Read what `tracemark profile --json` printed."""
    profile = _FORMAT.decode(Profile, map_file(path), path_text(path))
    figures = [one.seconds for rows in (profile.kernels, profile.lines, profile.modules) for one in rows]
    figures += [share for kernel in profile.kernels for _, share in kernel.shares]
    if not math.isfinite(sum(map(abs, figures))):
        raise _FORMAT.refusal(path_text(path), "a time is not finite")
    worked: list[KernelTime | LineTime] = [*profile.kernels, *profile.lines]
    counts = [count or 0 for one in worked for count in (one.flops, one.bytes_moved)]
    if not all(0 <= count < 2**63 for count in (*counts, *(byte_counts(profile.memory) if profile.memory else ()))):
        raise _FORMAT.refusal(path_text(path), "a count is negative or too large")
    return profile
