"""Writes timed runs in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tracemark.debugging.attribution import main_operations, main_origin
from tracemark.debugging.kernels.matching import Kernel
from tracemark.debugging.profiling.charging import Measurement, module_chain
from tracemark.debugging.profiling.kernel_events import Run
from tracemark.debuginfo.locations import Origin
from tracemark.support.files import PathLike, replacing

_PROCESS = 1
_MODULES, _LINES, _KERNELS = 1, 2, 3
_TRACK_NAMES = {_MODULES: "modules", _LINES: "source lines", _KERNELS: "kernels"}

_Event = dict[str, Any]


def write_trace(path: PathLike, title: str, measurements: Sequence[Measurement]) -> None:
    """Write tracks of modules, lines and kernels, with the parts and then the runs laid end to end."""
    events = [_name_event("process_name", _MODULES, title)]
    events += [_name_event("thread_name", track, name) for track, name in _TRACK_NAMES.items()]
    clock = 0.0
    for runs in zip(*(measurement.runs for measurement in measurements), strict=False):
        for measurement, run in zip(measurements, runs, strict=True):
            events += _run_events(measurement, run, clock)
            clock += 1 + max((round(event.start + event.duration) for event in run), default=0)
    with replacing(path) as file:
        file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())


def _run_events(measurement: Measurement, run: Run, clock: float) -> Iterator[_Event]:
    """Yield the slices of one run. A module's slice grows for as long as its kernels follow one another."""
    modules: list[_Event] = []
    under_way: list[_Event] = []
    for event in run:
        kernel, start = measurement.kernels[event.name], clock + event.start
        origin = _main_origin(kernel)
        location = origin and origin.source_location
        details = {"kind": kernel.kind, "ops": ", ".join(op.name for op in kernel.operations)}
        if origin:
            details |= {"module": origin.module_path, "call stack": "\n".join(map(str, origin.call_stack))}
        yield _slice(_KERNELS, event.name, start, event.duration) | {"args": details}
        if location:
            yield _slice(_LINES, f"{location.file_name}:{location.line}", start, event.duration)
        if not event.is_nested:
            chain = [measurement.part, *module_chain(origin.module_path if origin else "")]
            under_way = [one for one, name in zip(under_way, chain, strict=False) if one["name"] == name]
            opened = [_slice(_MODULES, name, start, 0) for name in chain[len(under_way) :]]
            modules += opened
            under_way += opened
            for module in under_way:
                module["dur"] = max(module["dur"], start + event.duration - module["ts"])
    yield from modules


def _main_origin(kernel: Kernel) -> Origin | None:
    return next(filter(None, map(main_origin, main_operations(kernel.kind, kernel.operations))), None)


def _slice(track: int, name: str, start: float, duration: float) -> _Event:
    return {"ph": "X", "pid": _PROCESS, "tid": track, "name": name, "ts": start, "dur": duration}


def _name_event(what: str, track: int, name: str) -> _Event:
    return {"ph": "M", "pid": _PROCESS, "tid": track, "name": what, "args": {"name": name}}
