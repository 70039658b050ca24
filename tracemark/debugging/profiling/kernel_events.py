"""Reads the profiles that engines write."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import isfinite, prod
from typing import Any, NamedTuple

from tracemark.errors import ArtifactError
from tracemark.formats.onnx.graph import ValueInfo
from tracemark.formats.onnx.schema import DTYPES
from tracemark.signatures.signature import ITEM_SIZES
from tracemark.support.file_kinds import FileKind, kind_note
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.limits import LARGEST_REPORT, check_size

_KERNEL_SUFFIX = "_kernel_time"
CONTROL_FLOW = ("If", "Loop", "Scan")
_MOST_AXES = 64
_SIDES = ("input", "output")
_MICROSECONDS_IN_MILLISECOND = 1000
_NIBBLES = {21: "uint4", 22: "int4"}
_DTYPE_NAMES = {
    "float": "float32",
    "double": "float64",
    "Float8E4M3FN": "float8_e4m3fn",
    "Float8E5M2": "float8_e5m2",
    "UInt4x2": "uint4",
    "Int4x2": "int4",
}
"""The dtypes that ONNX Runtime's profiler spells in its own way."""


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of_weight(weight: ValueInfo) -> "TensorType":
        return TensorType((DTYPES | _NIBBLES).get(weight.element_type, ""), tuple(map(int, weight.shape)))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (self.size + 1) // 2 if self.dtype in _NIBBLES.values() else self.size * ITEM_SIZES.get(self.dtype, 1)


@dataclass(slots=True)
class KernelEvent:
    """One call of a kernel. Times are in microseconds, from the start of the run."""

    name: str
    kind: str
    start: float
    duration: float
    own_duration: float
    """The duration without the kernels that ran inside this one, as those of a loop's body do."""
    is_nested: bool = False
    operands: tuple[TensorType, ...] = ()
    """The types that the engine recorded, which leave out packed weights and anything that is not a tensor."""
    results: tuple[TensorType, ...] = ()


Run = list[KernelEvent]


@dataclass(frozen=True, slots=True)
class Recording:
    runs: list[Run]
    providers: frozenset[str] = frozenset()
    averaged_runs: int = 0
    """How many runs TensorRT averaged into the one that it gives. It is 0 for ONNX Runtime."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For ONNX Runtime, the shape of each kernel's first result in one of the runs, by the kernel's name."""


class _Span(NamedTuple):
    start: float
    end: float
    run: Run


def read_recording(path: PathLike) -> Recording:
    """Read ONNX Runtime's profile, or what `trtexec --exportProfile` wrote."""
    with _reading(path, "a profile from ONNX Runtime or from trtexec --exportProfile") as stored:
        entries = stored["traceEvents"] if isinstance(stored, dict) else stored
        is_trtexec = any("averageMs" in entry for entry in entries)
        recording = _from_trtexec(entries) if is_trtexec else _from_onnxruntime(entries)
    if not recording.runs:
        raise ArtifactError(f"{path_text(path)} records no run of a model")
    return recording


def end_to_end(runs: Iterable[Run]) -> Run:
    """Return one run in which these follow each other."""
    joined: Run = []
    clock = 0.0
    for run in runs:
        joined += [replace(event, start=clock + event.start) for event in run]
        clock += max((event.start + event.duration for event in run), default=0)
    return joined


def read_layer_info(path: PathLike) -> dict[str, tuple[str, str]]:
    """Read each layer's kind and metadata from `trtexec --exportLayerInfo`, which without detail has only names."""
    with _reading(path, "what trtexec --exportLayerInfo writes") as stored:
        layers = [layer for layer in stored["Layers"] if isinstance(layer, dict)]
        return {str(one["Name"]): (str(one.get("LayerType", "")), str(one.get("Metadata", ""))) for one in layers}


@contextmanager
def _reading(path: PathLike, expected: str) -> Iterator[Any]:
    name, content = path_text(path), map_file(path)
    if note := kind_note(content, FileKind.JSON):
        raise ArtifactError(f"{name} is not {expected}{note}")
    try:
        check_size("it", len(content), LARGEST_REPORT)
        # The engines write names as they are, without escaping them.
        yield json.loads(str(content, json.detect_encoding(bytes(content[:4])), "replace"), strict=False)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"the key {error} is absent" if isinstance(error, KeyError) else error
        raise ArtifactError(f"{name} is not {expected}, or is cut short: {cause}") from error


def _from_trtexec(entries: list[dict[str, Any]]) -> Recording:
    run: Run = []
    for entry in (entry for entry in entries if "name" in entry):
        duration = _time(entry["averageMs"]) * _MICROSECONDS_IN_MILLISECOND
        start = run[-1].start + run[-1].duration if run else 0
        run.append(KernelEvent(str(entry["name"]), "", start, duration, duration))
    count = next((int(entry["count"]) for entry in entries if "count" in entry), 1)
    return Recording([run], averaged_runs=max(count, 1))


def _from_onnxruntime(entries: list[dict[str, Any]]) -> Recording:
    """Group kernels by the run that was under way on their thread. Those of a run that never ended are dropped."""
    kernels = [one for one in entries if one.get("cat") == "Node" and one["name"].endswith(_KERNEL_SUFFIX)]
    spans: dict[object, list[_Span]] = defaultdict(list)
    for entry in sorted((one for one in entries if one.get("name") == "model_run"), key=_by_start):
        span = _Span(_time(entry["ts"]), _time(entry["ts"]) + _time(entry["dur"]), [])
        spans[entry.get("tid", 0)].append(span)
        spans[None].append(span)
    enclosing: dict[object, list[tuple[float, KernelEvent]]] = defaultdict(list)
    known: dict[tuple[TensorType, ...], tuple[TensorType, ...]] = {}
    for entry in sorted(kernels, key=_by_start):
        start, duration, thread = _time(entry["ts"]), _time(entry["dur"]), entry.get("tid", 0)
        candidates = spans.get(thread) or spans[None]
        index = bisect_right(candidates, start, key=lambda span: span.start)
        if index and start <= (span := candidates[index - 1]).end:
            name, kind = entry["name"].removesuffix(_KERNEL_SUFFIX), str(entry["args"]["op_name"])
            operands, results = (_types(entry["args"].get(f"{side}_type_shape", ()), known) for side in _SIDES)
            span.run.append(KernelEvent(name, kind, start - span.start, duration, duration, False, operands, results))
            _nest(span.run[-1], start, enclosing[thread])
    providers = frozenset(str(entry["args"].get("provider", "")) for entry in kernels) - {""}
    runs = [span.run for span in spans[None]]
    shapes = {event.name: event.results[0].shape for run in runs for event in run if event.results}
    return Recording(runs, providers, shapes=shapes)


def _types(
    stored: Iterable[Mapping[str, Any]], known: dict[tuple[TensorType, ...], tuple[TensorType, ...]]
) -> tuple[TensorType, ...]:
    """Read a list of types. Most repeat in every run, so `known` keeps one copy of each."""
    pairs = (pair for typed in stored for pair in typed.items())
    types = tuple(TensorType(_DTYPE_NAMES.get(dtype, dtype), tuple(map(int, shape))) for dtype, shape in pairs)
    if any(len(one.shape) > _MOST_AXES or not all(0 <= size < 2**63 for size in one.shape) for one in types):
        raise ValueError("not a shape")
    return known.setdefault(types, types)


def _nest(event: KernelEvent, start: float, enclosing: list[tuple[float, KernelEvent]]) -> None:
    """Take a kernel's time from the one around it. `enclosing` has the control flow under way, each with its end."""
    while enclosing and enclosing[-1][0] <= start:
        enclosing.pop()
    if enclosing:
        outer = enclosing[-1][1]
        outer.own_duration, event.is_nested = max(outer.own_duration - event.duration, 0), True
    if event.kind in CONTROL_FLOW:
        enclosing.append((start + event.duration, event))


def _by_start(entry: Mapping[str, Any]) -> tuple[float, float]:
    return _time(entry["ts"]), -_time(entry["dur"])


def _time(stored: Any) -> float:
    if not isfinite(time := float(stored)) or time < 0:
        raise ValueError("not a time")
    return time
