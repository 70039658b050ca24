"""Holds the result of `compare`, and gives it as text and as JSON that can be read back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from tracemark.debugging.text import as_text, counted, note_lines, told_apart
from tracemark.debuginfo.locations import Origin
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.json_files import INFINITY, DocumentFormat
from tracemark.support.limits import LARGEST_REPORT

_FORMAT = DocumentFormat(
    "comparison",
    1,
    "the output of `tracemark compare --json`",
    ("diverged", "first"),
    LARGEST_REPORT,
    ("artifact_digest",),
)
_MOST_LISTED = 8


class Verdict(StrEnum):
    """What `compare` concluded about one result of an op."""

    MATCHES = "matches"
    """The result agrees with the model's, within the tolerance."""
    MAKES_ERROR = "makes an error"
    """The result is wrong for the operands that the op was given."""
    PASSES_ON = "passes an error on"
    """The op is right, but its result differs from the model's because its operands did."""
    UNSPECIFIED = "unspecified"
    """Chance, a tie or rounding decides the result, so a different one is not wrong."""


@dataclass(frozen=True, slots=True)
class OpCheck:
    """The check of one tensor against the model's. Errors are relative, and infinite when there is no measure."""

    part: str
    op_id: int
    name: str
    origin: Origin
    verdict: Verdict
    local_error: float
    """The error that this op makes, measured by giving the model's op the artifact's own operands."""
    accumulated_error: float
    """The error against the model's own run, which includes that of earlier ops."""
    tolerance: float
    details: tuple[str, ...] = ()
    covers: tuple[Origin, ...] = ()
    """For an op that makes an error, the other expressions that were fused or folded into the same check."""


@dataclass(frozen=True, slots=True)
class OutputCheck:
    """The check of an output or an updated state of the fully optimised run against the model's."""

    name: str
    error: float
    tolerance: float
    stepwise_error: float
    """The error when the ops run one at a time, without the engine's fusions."""
    export_error: float = 0.0
    """The error of the exported program against the module itself, when there is one."""

    @property
    def diverged(self) -> bool:
        return max(self.error, self.export_error) > self.tolerance


@dataclass(frozen=True, slots=True)
class Comparison:
    """The result of `compare`: where an artifact departs from its model, if it does."""

    entrypoint: str
    """The name of the entry point that was run."""
    checks: tuple[OpCheck, ...]
    """The check of each tensor, in order, with its `origin`, `verdict`, `local_error` and `accumulated_error`."""
    outputs: tuple[OutputCheck, ...]
    """The check of each output and updated state, with its `name`, `error` and `tolerance`."""
    notes: tuple[str, ...] = ()
    """Remarks on how the comparison was made, and on what it left out."""
    excerpt: tuple[str, ...] = ()
    """The call stack and source text of `first`."""
    artifact_digest: str = ""
    """The digest of the artifact, by which `report` refuses another's comparison. It may be empty in an old file."""

    @property
    def faults(self) -> tuple[OpCheck, ...]:
        """The checks of the ops that make an error, in order."""
        return tuple(one for one in self.checks if one.verdict is Verdict.MAKES_ERROR)

    @property
    def diverged(self) -> bool:
        """Whether an op makes an error or an output is beyond its tolerance."""
        return bool(self.faults) or any(one.diverged for one in self.outputs)

    @property
    def first(self) -> OpCheck | None:
        """The first fault. If outputs diverge without one, the check at which small errors grew large."""
        if faults := self.faults:
            return faults[0]
        grown = (one for one in self.checks if one.verdict is Verdict.PASSES_ON)
        return next(grown, None) if any(one.stepwise_error > one.tolerance for one in self.outputs) else None

    @property
    def errors(self) -> dict[tuple[str, int], float]:
        """The largest error that each checked op makes, by part and op id. It can be infinite."""
        errors: dict[tuple[str, int], float] = {}
        for one in self.checks:
            if one.verdict is not Verdict.UNSPECIFIED:
                errors[one.part, one.op_id] = max(one.local_error, errors.get((one.part, one.op_id), 0.0))
        return errors

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`. JSON has no infinity, so that is the string `"inf"`."""
        first = self.first and _plain(self.first) | {"location": str(self.first.origin.source_location or "")}
        return _FORMAT.encode({"diverged": self.diverged, "first": first, **_plain(self)})

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Comparison":
        """Rebuild a comparison from the data that `to_json` returns and `tracemark compare --json` prints."""
        return _FORMAT.convert(Comparison, stored, "this")

    def __str__(self) -> str:
        return as_text([*self._finding(), *self._outputs(), *note_lines(self.notes)])

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        from tracemark.debugging.reporting.notebook import show_comparison

        return show_comparison(self)

    def _finding(self) -> Iterator[str]:
        first, faults = self.first, self.faults
        if first is None:
            worst = max(self.errors.values(), default=0.0)
            checked = f"{counted(len(self.checks), 'result')} checked, largest local error {worst:.2g}"
            yield f"{'no op diverges' if self.diverged else 'no divergence'}: {checked}"
            if any(map(is_engines_fault, self.outputs)):
                yield "only the fully optimised run diverges, so the fault is in the engine's own rewrites of the graph"
            if any(one.export_error > one.tolerance for one in self.outputs):
                yield "the exported program differs from the module, as tracing kept a branch that it does not take"
            return
        yield f"{'first divergence' if faults else 'no op is wrong, but small errors grow large'}: {first.origin}"
        yield from (f"  {line}".rstrip() for line in self.excerpt)
        errors = f"local error {error_text(first.local_error, first.tolerance)}"
        yield f"  {first.name} in {first.part}: {errors}, accumulated {first.accumulated_error:.2g}"
        yield from (f"  {line}" for line in first.details)
        yield from _listed("  the same check covers:", [f"  {origin}" for origin in first.covers])
        others = [f"{one.local_error:<8.2g} {one.origin}" for one in faults[1:]]
        yield from _listed("other ops that make an error:", others)
        if passing := sum(one.verdict is Verdict.PASSES_ON and one is not first for one in self.checks):
            yield f"{passing} of the {len(self.checks)} results checked only pass an error on"

    def _outputs(self) -> Iterator[str]:
        def line(one: OutputCheck) -> str:
            alone = f", but {one.stepwise_error:.2g} without the engine's fusions" if is_engines_fault(one) else ""
            alone += f", and the export's own is {one.export_error:.2g}" if one.export_error > one.tolerance else ""
            state = "diverges" if one.diverged else "matches"
            return f"{one.name} {state}: error {error_text(one.error, one.tolerance)}{alone}"

        worst_first = sorted(self.outputs, key=lambda one: (one.diverged, one.error), reverse=True)
        yield from _listed("outputs:", [line(one) for one in worst_first])


def error_text(error: float, tolerance: float) -> str:
    shown, bound = told_apart(error, tolerance)
    return f"{shown} (tolerance {bound})"


def is_engines_fault(output: OutputCheck) -> bool:
    return output.stepwise_error <= output.tolerance < output.error


def _listed(heading: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield heading
        yield from (f"  {line}" for line in lines[:_MOST_LISTED])
    if len(lines) > _MOST_LISTED:
        yield f"  and {len(lines) - _MOST_LISTED} more"


def _plain(result: Comparison | OpCheck) -> dict[str, Any]:
    return asdict(result, dict_factory=lambda items: {key: INFINITY if one == math.inf else one for key, one in items})


def read_comparison(path: PathLike) -> Comparison:
    return _FORMAT.decode(Comparison, map_file(path), path_text(path))
