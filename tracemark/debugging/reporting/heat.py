"""Turns a profile or a comparison into *heat*: the times or errors that shade the page's ops, lines and modules."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from tracemark.debugging.comparing.comparison import Comparison, Verdict, read_comparison
from tracemark.debugging.identity import artifact_digest
from tracemark.debugging.profiling.charging import module_chain, origin_times
from tracemark.debugging.profiling.timings import Profile, read_profile, records_digest
from tracemark.debugging.reporting.contents import Contents, Row
from tracemark.debugging.text import counted
from tracemark.debuginfo.locations import Origin
from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.support.files import PathLike

_OpKey = tuple[str, int]
_Key = TypeVar("_Key", bound=Hashable)


def profile_heat(given: Profile | PathLike, contents: Contents) -> Row:
    """Return times as heat. Lines and modules have the profile's own, so the page agrees with `tracemark profile`."""
    profile = given if isinstance(given, Profile) else read_profile(given)
    seconds = profile.seconds_by_op
    has_its_names = profile.records_digest == records_digest(contents.artifact)
    has_its_ops = has_its_names and seconds.keys() <= contents.operations.keys()
    _refuse_if_foreign("profile", has_its_ops, profile.artifact_digest, contents.artifact)
    remarks = defaultdict(list)
    for kernel in profile.kernels:
        for op_id, _ in kernel.shares:
            if len(kernel.shares) > 1:
                remarks[kernel.part, op_id].append(f"its share of {kernel.name}, a kernel for {len(kernel.shares)} ops")
    lines = {(one.file_name, one.line): one.seconds for one in profile.lines}
    modules = {one.path: one.seconds for one in profile.modules}
    summary = f"{profile.seconds * 1000:.3f} ms a run, {profile.attributed:.1%} attributed"
    calls = _gathered(origin_times(profile.kernels, contents.artifact.records()), _callers, operator.add)
    return {
        "name": "Time",
        "unit": "seconds",
        "summary": summary,
        "total": profile.seconds,
        "faults": [],
        "blamed": [],
        **_figures(contents, seconds, lines, calls, modules, remarks),
    }


def comparison_heat(given: Comparison | PathLike, contents: Contents) -> Row:
    """Return errors as heat. A line or a module has the largest error that one of its ops makes."""
    comparison = given if isinstance(given, Comparison) else read_comparison(given)
    remarks: dict[_OpKey, list[str]] = defaultdict(list)
    names = {key: op.name for key, op in contents.operations.items()}
    has_its_ops = all(names.get((one.part, one.op_id)) == one.name for one in comparison.checks)
    _refuse_if_foreign("comparison", has_its_ops, comparison.artifact_digest, contents.artifact)
    for one in comparison.checks:
        verdict = f"{one.verdict}: tolerance {one.tolerance:.2g}, accumulated error {one.accumulated_error:.2g}"
        remarks[one.part, one.op_id] += [verdict, *one.details]
    errors, first = comparison.errors, comparison.first
    judged = [one for one in comparison.checks if one.verdict is not Verdict.UNSPECIFIED]
    made = [(one.origin, one.local_error) for one in judged]
    lines, calls = _gathered(made, _lines, max), _gathered(made, _callers, max)
    # Of the expressions fused into an op, the one with the largest error.
    blamed = {(one.part, one.op_id): one.origin for one in sorted(judged, key=lambda one: one.local_error)}
    known = contents.origin_indexes
    faults = [one for one in comparison.checks if one is first or one.verdict is Verdict.MAKES_ERROR]
    finding = "the outputs diverge" if comparison.diverged else "no divergence"
    finding = f"first divergence at {first.origin.source_location or first.name}" if first else finding
    return {
        "name": "Error",
        "unit": "error",
        "summary": f"{finding}; {counted(len(comparison.checks), 'result')} checked",
        "faults": [contents.op_indexes[one.part, one.op_id] for one in faults],
        "blamed": [(contents.op_indexes[op], known[origin]) for op, origin in blamed.items() if origin in known],
        **_figures(contents, errors, lines, calls, _gathered(made, _modules, max), remarks),
    }


def _refuse_if_foreign(kind: str, has_its_ops: bool, digest: str, artifact: Artifact) -> None:
    # A file without a digest can be judged only by the names of its ops.
    if not has_its_ops or (digest and digest != artifact_digest(artifact)):
        raise UsageError(f"the {kind} is of another artifact than {artifact.path}")


def _gathered(
    figures: Iterable[tuple[Origin, float]],
    keys_of: Callable[[Origin], Iterable[_Key]],
    combine: Callable[[float, float], float],
) -> dict[_Key, float]:
    totals: dict[_Key, float] = {}
    for origin, figure in figures:
        for key in dict.fromkeys(keys_of(origin)):
            totals[key] = combine(totals.get(key, 0.0), figure)
    return totals


def _lines(origin: Origin) -> Iterable[tuple[str, int]]:
    return [(at.file_name, at.line)] if (at := origin.source_location) else []


def _callers(origin: Origin) -> Iterable[tuple[str, int]]:
    return ((at.file_name, at.line) for at in origin.call_stack)


def _modules(origin: Origin) -> Iterable[str]:
    return "", *module_chain(origin.module_path)


def _figures(
    contents: Contents,
    ops: Mapping[_OpKey, float],
    lines: Mapping[tuple[str, int], float],
    calls: Mapping[tuple[str, int], float],
    modules: Mapping[str, float],
    remarks: Mapping[_OpKey, list[str]],
) -> Row:
    files = contents.file_indexes
    places = {(file, line): (files[file], line) for file, line in (*lines, *calls) if file in files}
    return {
        "ops": _indexed(ops, contents.op_indexes),
        "lines": _indexed(lines, places),
        "calls": _indexed(calls, places),
        "modules": _indexed(modules, contents.module_indexes),
        "remarks": [(contents.op_indexes[op], list(dict.fromkeys(texts))) for op, texts in remarks.items()],
    }


def _indexed(figures: Mapping[_Key, float], indexes: Mapping[_Key, object]) -> list[tuple[object, float | str]]:
    """Pair each figure with the index of its row. JSON has no infinity, so that goes as text."""
    known = ((indexes[key], figure) for key, figure in figures.items() if key in indexes)
    return [(index, figure if math.isfinite(figure) else "Infinity") for index, figure in known]
