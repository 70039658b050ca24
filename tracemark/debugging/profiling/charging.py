"""Charges the time of kernels to ops, lines and modules, each microsecond once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tracemark.debugging.attribution import main_operations, main_origins
from tracemark.debugging.kernels.matching import Kernel
from tracemark.debugging.profiling.kernel_events import Run
from tracemark.debugging.profiling.timings import KernelTime, LineTime, ModuleTime
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.locations import Origin
from tracemark.debuginfo.records import DebugInfoRecord

_MICROSECOND = 1e-6

Average = Callable[[Sequence[float]], float]


@dataclass(frozen=True, slots=True)
class Measurement:
    """The timed runs of one part, and what each kernel in them stands for."""

    part: str
    runs: Sequence[Run]
    kernels: Mapping[str, Kernel]


def kernel_times(measurements: Iterable[Measurement], average: Average) -> tuple[KernelTime, ...]:
    times = (time for measurement in measurements for time in _kernel_times(measurement, average))
    return tuple(sorted(times, key=lambda time: -time.seconds))


def _kernel_times(measurement: Measurement, average: Average) -> Iterator[KernelTime]:
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(measurement.runs))
    for index, run in enumerate(measurement.runs):
        for event in run:
            totals[event.name][index] += event.own_duration * _MICROSECOND
    for name, seconds in totals.items():
        kernel = measurement.kernels[name]
        main = main_operations(kernel.kind, kernel.operations)
        shares = tuple((op.op_id, 1 / len(main) if op in main else 0.0) for op in kernel.operations)
        yield KernelTime(measurement.part, name, kernel.kind, average(seconds), shares)


def origin_times(kernels: Iterable[KernelTime], records: Mapping[str, DebugInfoRecord]) -> list[tuple[Origin, float]]:
    """Divide each op's share of its kernel's time equally among the op's main origins."""
    times = []
    for kernel in kernels:
        for op_id, share in (one for one in kernel.shares if one[1]):
            origins = main_origins(records[kernel.part].operations[op_id])
            times += [(origin, kernel.seconds * share / len(origins)) for origin in origins]
    return times


def line_times(origins: Iterable[tuple[Origin, float]], sources: Sources) -> tuple[LineTime, ...]:
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for origin, seconds in origins:
        location = origin.source_location
        totals[(location.file_name, location.line) if location else ("", 0)] += seconds
    lines = (
        LineTime(file_name, line, seconds, sources[file_name].lines.get(line, "").strip())
        for (file_name, line), seconds in totals.items()
    )
    return tuple(sorted(lines, key=lambda line: -line.seconds))


def module_times(origins: Iterable[tuple[Origin, float]]) -> tuple[ModuleTime, ...]:
    own: dict[str, float] = defaultdict(float)
    for origin, seconds in origins:
        own[origin.module_path] += seconds
    whole: dict[str, float] = defaultdict(float)
    for path, seconds in own.items():
        for enclosing in ["", *module_chain(path)]:
            whole[enclosing] += seconds
    modules = (ModuleTime(path, seconds, own.get(path, 0.0)) for path, seconds in whole.items())
    return tuple(sorted(modules, key=lambda module: (-module.seconds, module.path)))


def module_chain(path: str) -> list[str]:
    """Return the paths from the outermost module under the root down to this one."""
    steps = path.split(".") if path else []
    return [".".join(steps[: depth + 1]) for depth in range(len(steps))]
