"""What `inspect` found: as data, as JSON and as text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tracemark.debugging.inspecting import listing
from tracemark.debugging.inspecting.stored_weights import StoredWeight
from tracemark.debugging.operation_views import operation_json
from tracemark.debugging.sources import SourceText, change_notes
from tracemark.debugging.wording import as_text, columns, counted, note_lines
from tracemark.formats.records import OperationRecord
from tracemark.formats.signature import Route, Signature, TensorSpec

Grouping = Literal["line", "module", "op", "weight"]

_LISTINGS = {"line": listing.by_line, "module": listing.by_module, "op": listing.by_op}


@dataclass(frozen=True, slots=True)
class InspectedPart:
    signature: Signature
    weights: tuple[StoredWeight, ...]
    operation_count: int | None
    """None when there are no records."""
    operations: tuple[OperationRecord, ...]
    """Those that pass the filters."""
    original_name: str | None = None
    """What it was called before stripping numbered it."""


@dataclass(frozen=True, slots=True)
class Inspection:
    path: str
    format: str
    file_bytes: int
    """With external data, and all of a folder."""
    weight_bytes: int | None
    """A weight that several parts share counts once. None when the graphs cannot be read."""
    debug_bytes: int
    build_id: str
    has_precision_plan: bool
    entry_points: tuple[Route, ...]
    parts: Mapping[str, InspectedPart]
    states: tuple[TensorSpec, ...]
    user_files: Mapping[str, str]
    sources: Mapping[str, SourceText]
    notes: tuple[str, ...]
    by: Grouping
    annotate: str | None
    """The file that `str` shows in place of the summary."""

    def to_json(self) -> dict[str, Any]:
        def entry_point(route: Route) -> dict[str, Any]:
            found = ((step.part, op) for step in route.steps for op in self.parts[step.part].operations)
            ops = [{"part": part, **operation_json(op)} for part, op in found]
            return asdict(route.signature) | {"steps": list(map(asdict, route.steps)), "operations": ops}

        return {
            "path": self.path,
            "format": self.format,
            "bytes": {"file": self.file_bytes, "weights": self.weight_bytes, "debug_table": self.debug_bytes},
            "build_id": self.build_id,
            "has_precision_plan": self.has_precision_plan,
            "entry_points": list(map(entry_point, self.entry_points)),
            "parts": [
                asdict(one.signature) | {"weights": list(map(asdict, one.weights))} for one in self.parts.values()
            ],
            "states": list(map(asdict, self.states)),
            "user_files": dict(self.user_files),
            "sources": {name: source.availability for name, source in self.sources.items()},
            "notes": self.notes,
        }

    def __str__(self) -> str:
        if self.annotate is None:
            return as_text(self._summary())
        operations = [op for part in self.parts.values() for op in part.operations]
        annotated = listing.annotated(self.annotate, self.sources[self.annotate], operations)
        return as_text([*annotated, *note_lines(self.notes)])

    def _summary(self) -> Iterator[str]:
        weights = "" if self.weight_bytes is None else f"weights {_byte_size(self.weight_bytes)}, "
        sizes = f"{weights}debug table {_byte_size(self.debug_bytes)}"
        build = f", build {self.build_id}" if self.build_id else ""
        yield f"{self.path}: {self.format}, {_byte_size(self.file_bytes)} ({sizes}){build}"
        yield from (f"  state   {spec}" for spec in self.states)
        yield from (f"  file    {role}: {path}" for role, path in self.user_files.items())
        for route in self.entry_points:
            parts = [self.parts[step.part] for step in route.steps]
            yield from ("", f"entry point {route.signature.name}{_count(parts)}")
            yield from _indented(interface_lines(route))
            if len(parts) == 1:
                yield from _indented(self._contents(parts[0]))
                continue
            for part in parts:
                weights = f", weights {_byte_size(sum(one.nbytes for one in part.weights))}" if part.weights else ""
                before = f" ({part.original_name})" if part.original_name else ""
                yield from ("", f"  part {part.signature.name}{before}{_count([part])}{weights}")
                yield from _indented(_indented([*_tensors(part.signature), *self._contents(part)]))
        if notes := [*self.notes, *change_notes(self.sources)]:
            yield from ("", *note_lines(notes))

    def _contents(self, part: InspectedPart) -> Iterator[str]:
        if self.by == "weight":
            largest_first = sorted(part.weights, key=lambda weight: -weight.nbytes)
            yield from ("", *columns((f"{_byte_size(one.nbytes):>9}", one.name) for one in largest_first))
        elif part.operations:
            yield from ("", *_LISTINGS[self.by](part.operations))
        if self.has_precision_plan and part.operations:
            yield from ("", "precision", *_indented(listing.precision_notes(part.operations)))


def _byte_size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _count(parts: list[InspectedPart]) -> str:
    if any(part.operation_count is None for part in parts):
        return ""
    total, shown = sum(part.operation_count or 0 for part in parts), sum(len(part.operations) for part in parts)
    return f": {f'{shown:,} of ' if shown != total else ''}{counted(total, 'op')}"


def _tensors(signature: Signature) -> Iterator[str]:
    yield from (f"input   {spec}" for spec in signature.inputs)
    yield from (f"output  {one}" + (f", updating {one.updates}" if one.updates else "") for one in signature.outputs)


def interface_lines(route: Route) -> Iterator[str]:
    signature = route.signature
    yield from _tensors(signature)
    for size in signature.sizes:
        limits = size if size.lower or size.upper is not None else "any size"
        yield f"size    {size.name}: {limits}" + (f", exported at {size.example}" if size.example is not None else "")
    yield from (f"needs   {condition.expression}, as {condition.reason}" for condition in signature.conditions)
    for step in route.steps if len(route.steps) > 1 else ():
        yield f"step    {step.part}({', '.join(step.inputs)}) -> {', '.join(step.outputs)}"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" if line else "" for line in lines)
