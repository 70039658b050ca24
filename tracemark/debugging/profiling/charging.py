"""Charges the time and the work of kernels to ops, lines and modules, each microsecond once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tracemark.debugging.attribution import main_operations, main_origins
from tracemark.debugging.kernels.matching import Kernel
from tracemark.debugging.profiling.calls import call_of
from tracemark.debugging.profiling.kernel_events import KernelEvent, Run
from tracemark.debugging.profiling.timings import KernelTime, LineTime, ModuleTime
from tracemark.debugging.profiling.work import UNKNOWN, Work, total, work_of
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
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes that the part was given, if they are known and the same in every run."""


def kernel_times(measurements: Iterable[Measurement], average: Average) -> tuple[KernelTime, ...]:
    times = (time for measurement in measurements for time in _kernel_times(measurement, average))
    return tuple(sorted(times, key=lambda time: -time.seconds))


def _kernel_times(measurement: Measurement, average: Average) -> Iterator[KernelTime]:
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(measurement.runs))
    for index, run in enumerate(measurement.runs):
        for event in run:
            totals[event.name][index] += event.own_duration * _MICROSECOND
    work = _kernel_work(measurement)
    for name, seconds in totals.items():
        kernel = measurement.kernels[name]
        main = main_operations(kernel.kind, kernel.operations)
        shares = tuple((op.op_id, 1 / len(main) if op in main else 0.0) for op in kernel.operations)
        yield KernelTime(measurement.part, name, kernel.kind, average(seconds), shares, *work[name])


def _kernel_work(measurement: Measurement) -> dict[str, Work]:
    """Return the work of each kernel, as a mean over the runs."""
    events: dict[Hashable, list[KernelEvent]] = defaultdict(list)
    for event in (event for run in measurement.runs for event in run):
        events[event.name, event.operands, event.results].append(event)
    calls: dict[str, list[tuple[Work, float]]] = defaultdict(list)
    for alike in events.values():
        call = call_of(alike[0], measurement.kernels)
        work = work_of(call, measurement.input_shapes) if call else UNKNOWN
        calls[alike[0].name].append((work, len(alike) / len(measurement.runs)))
    return {name: total(own) for name, own in calls.items()}


def origin_times(kernels: Iterable[KernelTime], records: Mapping[str, DebugInfoRecord]) -> list[tuple[Origin, float]]:
    return [(origin, kernel.seconds * share) for origin, kernel, share in _origin_shares(kernels, records)]


def _origin_shares(
    kernels: Iterable[KernelTime], records: Mapping[str, DebugInfoRecord]
) -> Iterator[tuple[Origin, KernelTime, float]]:
    """Divide each op's share of its kernel equally among the op's main origins."""
    for kernel in kernels:
        for op_id, share in (one for one in kernel.shares if one[1]):
            origins = main_origins(records[kernel.part].operations[op_id])
            yield from ((origin, kernel, share / len(origins)) for origin in origins)


def line_times(
    kernels: Iterable[KernelTime], records: Mapping[str, DebugInfoRecord], sources: Sources
) -> tuple[LineTime, ...]:
    shares: dict[tuple[str, int], list[tuple[KernelTime, float]]] = defaultdict(list)
    for origin, kernel, share in _origin_shares(kernels, records):
        shares[line_of(origin)].append((kernel, share))

    def line(at: tuple[str, int]) -> LineTime:
        seconds = sum(kernel.seconds * share for kernel, share in shares[at])
        work = total([(Work(kernel.flops, kernel.bytes_moved), share) for kernel, share in shares[at]])
        return LineTime(*at, seconds, sources.line_text(*at), *work)

    return tuple(sorted(map(line, shares), key=lambda line: -line.seconds))


def line_of(origin: Origin | None) -> tuple[str, int]:
    location = origin.source_location if origin else None
    return (location.file_name, location.line) if location else ("", 0)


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
