"""Turns a profile or a comparison into *heat*: the times, bytes or errors that shade ops, lines and modules."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from tracemark.debugging.comparing.comparison import Comparison, Verdict
from tracemark.debugging.identity import artifact_digest
from tracemark.debugging.profiling.charging import module_chain, origin_times
from tracemark.debugging.profiling.memory import Memory
from tracemark.debugging.profiling.timings import KernelTime, LineTime, Profile, records_digest
from tracemark.debugging.reporting.contents import Contents, Row
from tracemark.debugging.text import byte_size, counted
from tracemark.debuginfo.locations import Origin
from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.signatures.signature import Route

_OpKey = tuple[str, int]
_Line = tuple[str, int]
_Key = TypeVar("_Key", bound=Hashable)


def profile_heats(profile: Profile, contents: Contents) -> list[Row]:
    """Return times as heat, and memory too. Lines and modules have the profile's own figures, so the two agree."""
    has_its_names = profile.records_digest == records_digest(contents.artifact)
    has_its_ops = has_its_names and profile.seconds_by_op.keys() <= contents.operations.keys()
    _refuse_if_foreign("profile", has_its_ops, profile.artifact_digest, contents.artifact)
    entry = _entry_index(contents.artifact, profile.entrypoint, {kernel.part for kernel in profile.kernels})
    heats = [_time_heat(profile, contents)]
    heats += [_memory_heat(profile.memory, profile.kernels, contents)] if profile.memory else []
    return [heat | {"entry": entry, "notes": profile.notes} for heat in heats]


def _time_heat(profile: Profile, contents: Contents) -> Row:
    remarks = defaultdict(list)
    for kernel in profile.kernels:
        for op_id, share in kernel.shares:
            if len(kernel.shares) > 1:
                remarks[kernel.part, op_id].append(f"its share of {kernel.name}, a kernel for {len(kernel.shares)} ops")
            remarks[kernel.part, op_id] += _work(kernel) if share else []
    origins = origin_times(profile.kernels, contents.artifact.records())
    lines = {(one.file_name, one.line): one.seconds for one in profile.lines}
    modules = {one.path: one.seconds for one in profile.modules}
    work = {(one.file_name, one.line): _work(one) for one in profile.lines}
    return {
        "name": "Time",
        "unit": "seconds",
        "summary": f"{profile.seconds * 1000:.3f} ms a run, {profile.attributed:.1%} attributed",
        "total": profile.seconds,
        **_figures(contents, profile.seconds_by_op, origins, lines, modules, operator.add),
        "remarks": _indexed(remarks, contents.op_indexes),
        "lineRemarks": _indexed(work, _line_indexes(work, contents)),
    }


def _work(timed: KernelTime | LineTime) -> list[str]:
    """Describe the arithmetic and the traffic of a kernel or a line, with their rates."""
    if timed.flops is None or timed.bytes_moved is None or not timed.seconds:
        return []
    arithmetic = f"{timed.flops / 1e6:,.1f} MFLOP at {timed.flops / timed.seconds / 1e9:.1f} GFLOP/s"
    return [f"{arithmetic}, {byte_size(timed.bytes_moved)} moved at {timed.bytes_moved / timed.seconds / 1e9:.1f} GB/s"]


def _memory_heat(memory: Memory, kernels: Iterable[KernelTime], contents: Contents) -> Row:
    """Return the activations that are live at the peak as heat, with the weights and the live bytes over time."""
    ops: dict[_OpKey, float] = defaultdict(float)
    origins: list[tuple[Origin, float]] = []
    remarks = defaultdict(list)
    for one in memory.tensors:
        if one.op_id is not None and (op := contents.operations.get(key := (one.part, one.op_id))):
            ops[key] += one.nbytes
            remarks[key].append(f"{one.name}: {one.dtype}{list(one.shape)}")
            line = one.file_name, one.line
            makers = [origin for origin in op.origins if origin.module_path == one.module and line in _lines(origin)]
            origins += [(origin, one.nbytes) for origin in makers[:1]]
    main_ops = {
        (one.part, one.name): contents.op_indexes[one.part, max(one.shares, key=lambda share: share[1])[0]]
        for one in kernels
        if one.shares
    }
    lines = {(one.file_name, one.line): one.nbytes for one in memory.lines}
    modules = {one.path: one.activation_bytes for one in memory.modules if one.activation_bytes}
    stored = {one.path: one.weight_bytes + one.state_bytes for one in memory.modules}
    return {
        "name": "Memory",
        "unit": "bytes",
        "summary": f"{byte_size(memory.peak.nbytes)} of activations at the peak",
        "total": memory.peak.nbytes,
        **_figures(contents, ops, origins, lines, modules, operator.add),
        "remarks": _indexed(remarks, contents.op_indexes),
        "stored": _indexed(stored, contents.module_indexes),
        "beside": {"weights": memory.weight_bytes, "state": memory.state_bytes, "inputs": memory.input_bytes},
        "timeline": [(one.kernel, one.nbytes, main_ops.get((one.part, one.kernel))) for one in memory.timeline],
    }


def comparison_heat(comparison: Comparison, contents: Contents) -> Row:
    """Return errors as heat. A line or a module has the largest error that one of its ops makes."""
    remarks: dict[_OpKey, list[str]] = defaultdict(list)
    names = {key: op.name for key, op in contents.operations.items()}
    has_its_ops = all(names.get((one.part, one.op_id)) == one.name for one in comparison.checks)
    _refuse_if_foreign("comparison", has_its_ops, comparison.artifact_digest, contents.artifact)
    counts = Counter((one.part, one.op_id) for one in comparison.checks)
    for one in comparison.checks:
        # An op has a check for each expression whose result it holds, and their verdicts can differ.
        subject = f"{one.origin.torch_op} " * (counts[one.part, one.op_id] > 1)
        verdict = f"{one.verdict}: tolerance {one.tolerance:.2g}, accumulated error {one.accumulated_error:.2g}"
        remarks[one.part, one.op_id] += [subject + verdict, *one.details]
    first = comparison.first
    judged = [one for one in comparison.checks if one.verdict is not Verdict.UNSPECIFIED]
    made = [(one.origin, one.local_error) for one in judged]
    lines, modules = _gathered(made, _lines, max), _gathered(made, _modules, max)
    # Of the expressions fused into an op, the one with the largest error.
    blamed = {(one.part, one.op_id): one.origin for one in sorted(judged, key=lambda one: one.local_error)}
    known = contents.origin_indexes
    faults = [one for one in comparison.checks if one is first or one.verdict is Verdict.MAKES_ERROR]
    finding = "the outputs diverge" if comparison.diverged else "no divergence"
    finding = f"first divergence at {first.origin.source_location or first.name}" if first else finding
    return {
        "name": "Error",
        "unit": "error",
        "entry": _entry_index(contents.artifact, comparison.entrypoint, {one.part for one in comparison.checks}),
        "summary": f"{finding}; {counted(len(comparison.checks), 'result')} checked",
        "notes": comparison.notes,
        **_figures(contents, comparison.errors, made, lines, modules, max),
        "remarks": _indexed(remarks, contents.op_indexes),
        "faults": [contents.op_indexes[one.part, one.op_id] for one in faults],
        "blamed": [(contents.op_indexes[op], known[origin]) for op, origin in blamed.items() if origin in known],
    }


def _entry_index(artifact: Artifact, name: str, parts: set[str]) -> int:
    """Find the entry point that was measured. Without its name, that is the one whose parts are most like these."""

    def distance(route: Route) -> tuple[bool, int, int]:
        own = {step.part for step in route.steps}
        return route.signature.name != name, len(parts - own), len(own - parts)

    return artifact.routes.index(min(artifact.routes, key=distance))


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


def _lines(origin: Origin) -> Iterable[_Line]:
    return [(at.file_name, at.line)] if (at := origin.source_location) else []


def _callers(origin: Origin) -> Iterable[_Line]:
    return ((at.file_name, at.line) for at in origin.call_stack)


def _modules(origin: Origin) -> Iterable[str]:
    return "", *module_chain(origin.module_path)


def _figures(
    contents: Contents,
    ops: Mapping[_OpKey, float],
    origins: Sequence[tuple[Origin, float]],
    lines: Mapping[_Line, float],
    modules: Mapping[str, float],
    combine: Callable[[float, float], float],
) -> Row:
    calls = _gathered(origins, _callers, combine)
    return {
        "ops": _indexed(ops, contents.op_indexes),
        "origins": _indexed(_gathered(origins, lambda origin: [origin], combine), contents.origin_indexes),
        "lines": _indexed(lines, _line_indexes(lines, contents)),
        "calls": _indexed(calls, _line_indexes(calls, contents)),
        "modules": _indexed(modules, contents.module_indexes),
    }


def _line_indexes(lines: Iterable[_Line], contents: Contents) -> dict[_Line, tuple[int, int]]:
    files = contents.file_indexes
    return {(file, line): (files[file], line) for file, line in lines if file in files}


def _indexed(values: Mapping[_Key, object], indexes: Mapping[_Key, object]) -> list[tuple[object, object]]:
    """Pair each value with the index of its row. JSON has no infinity, so that goes as text."""
    known = ((indexes[key], value) for key, value in values.items() if key in indexes)
    return [(index, "Infinity" if isinstance(one, float) and not math.isfinite(one) else one) for index, one in known]
