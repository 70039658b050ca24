"""Holds the result of `inspect`, and gives it as text and as JSON."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tracemark.debugging.inspecting import listing
from tracemark.debugging.inspecting.engines import InspectedEngine
from tracemark.debugging.sources import SourceText, change_notes
from tracemark.debugging.text import Printed, as_text, byte_size, columns, counted, note_lines, operation_json
from tracemark.debuginfo.records import OperationRecord
from tracemark.formats.onnx.weights import StoredWeight
from tracemark.signatures.signature import Route, Signature, TensorSpec

Grouping = Literal["line", "module", "op", "weight"]

_LISTINGS = {"line": listing.by_line, "module": listing.by_module, "op": listing.by_op}


@dataclass(frozen=True, slots=True)
class InspectedEntryPoint:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parts: tuple[str, ...]
    """The parts, in the order in which they run. An unpartitioned entry point is one part of its own name."""


@dataclass(frozen=True, slots=True)
class InspectedPart:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    weights: tuple[StoredWeight, ...]
    operation_count: int | None
    """The number of ops before filtering, or None when there are no records."""
    operations: tuple[OperationRecord, ...]
    """The ops that pass the filters."""
    original_name: str | None = None
    """The part's name before stripping numbered it."""
    engine: InspectedEngine | None = None
    """What the part was built with and for, if it is a TensorRT engine."""
    opset: int | None = None
    ir_version: int | None = None


@dataclass(frozen=True, slots=True)
class InspectedFallback:
    provider: str
    oldest_onnxruntime: str

    def __str__(self) -> str:
        provider = f" with {self.provider}" if self.provider else ""
        release = f" {self.oldest_onnxruntime} or later" if self.oldest_onnxruntime else ""
        return f"an ONNX fallback, for ONNX Runtime{release}{provider}"


@dataclass(frozen=True, slots=True)
class Inspection(Printed):
    """The result of `inspect`: what an artifact holds."""

    path: str
    """The artifact's path."""
    format: str
    """The kind of artifact, such as `"asset"`, `"onnx"` or `"bundle"`."""
    file_bytes: int
    """The size on disk, with any external data, or of all the files in a folder."""
    weight_bytes: int | None
    """The size of the weights, counting shared ones once, or `None` if the graphs cannot be read."""
    debug_bytes: int
    """The size of the debug records."""
    build_id: str
    """The id that ties a stripped artifact to its symbol file."""
    has_precision_plan: bool
    """Whether the artifact stores the precision plan that it was converted with."""
    parts: Mapping[str, InspectedPart]
    """The graphs by name, each with its `inputs`, `outputs`, `weights` and the `operations` that pass the filters.

    ONNX has an `opset` and an `ir_version`. A TensorRT engine has an `engine`, with the `library` and the `version`
    that built it, its `compute_capabilities` and its `profile`.
    """
    states: tuple[TensorSpec, ...]
    """The name, dtype and shape of each tensor that is kept between runs."""
    files: Mapping[str, str]
    """The paths within a bundle of the files that were added to it, by role."""
    notes: tuple[str, ...]
    """Remarks on what could not be listed."""
    provider: str = field(default="", kw_only=True)
    """The execution provider that an asset was saved for, such as `"CUDAExecutionProvider"`, or `""` for the CPU."""
    oldest_onnxruntime: str = field(default="", kw_only=True)
    """The oldest release of ONNX Runtime that runs an asset's ONNX parts, such as `"1.24"`, or else `""`."""
    onnx_fallback: InspectedFallback | None = field(default=None, kw_only=True)
    """The `provider` and `oldest_onnxruntime` of the ONNX that an asset holds beside its engines, if it has any."""
    _routes: tuple[Route, ...] = field(repr=False)
    _batching: Mapping[str, tuple[str, ...]] = field(repr=False, compare=False)
    """The lines that say what is proved of each entry point's rows."""
    _sources: Mapping[str, SourceText] = field(repr=False, compare=False)
    _by: Grouping = field(repr=False, compare=False)
    _annotated: str | None = field(repr=False, compare=False)
    """The file that `str` shows in place of the summary."""

    @property
    def entry_points(self) -> Mapping[str, InspectedEntryPoint]:
        """The entry points by name, each with its `inputs`, its `outputs` and the names of the `parts` it runs."""
        found = ((route.signature, tuple(step.part for step in route.steps)) for route in self._routes)
        return {one.name: InspectedEntryPoint(one.name, one.inputs, one.outputs, parts) for one, parts in found}

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""

        def entry_point(route: Route) -> dict[str, Any]:
            found = ((step.part, op) for step in route.steps for op in self.parts[step.part].operations)
            ops = [{"part": name, **operation_json(op)} for name, op in found]
            return asdict(route.signature) | {"steps": list(map(asdict, route.steps)), "operations": ops}

        def part(one: InspectedPart) -> dict[str, Any]:
            lists = {key: list(map(asdict, getattr(one, key))) for key in ("inputs", "outputs", "weights")}
            plain = {key: getattr(one, key) for key in ("name", "original_name", "opset", "ir_version")}
            return {**plain, "engine": one.engine and asdict(one.engine), **lists}

        plain = ("path", "format", "file_bytes", "weight_bytes", "debug_bytes", "build_id", "has_precision_plan")
        return {
            **{key: getattr(self, key) for key in (*plain, "provider", "oldest_onnxruntime")},
            "onnx_fallback": self.onnx_fallback and asdict(self.onnx_fallback),
            "entry_points": list(map(entry_point, self._routes)),
            "parts": list(map(part, self.parts.values())),
            "states": list(map(asdict, self.states)),
            "files": dict(self.files),
            "sources": {name: source.availability for name, source in self._sources.items()},
            "notes": self.notes,
        }

    def __str__(self) -> str:
        if self._annotated is None:
            return as_text(self._summary())
        operations = [op for part in self.parts.values() for op in part.operations]
        annotated = listing.annotated(self._annotated, self._sources[self._annotated], operations)
        return as_text([*annotated, *note_lines(self.notes)])

    def _summary(self) -> Iterator[str]:
        weights = "" if self.weight_bytes is None else f"weights {byte_size(self.weight_bytes)}, "
        sizes = f"{weights}debug table {byte_size(self.debug_bytes)}"
        build = f", build {self.build_id}" if self.build_id else ""
        kind = f"{self.format} for {self.provider}" if self.provider else self.format
        yield f"{self.path}: {kind}, {byte_size(self.file_bytes)} ({sizes}){build}"
        if self.oldest_onnxruntime:
            yield f"  needs   ONNX Runtime {self.oldest_onnxruntime} or later"
        if self.onnx_fallback or (self.format == "asset" and any(part.engine for part in self.parts.values())):
            yield f"  has     {self.onnx_fallback or 'no ONNX fallback'}"
        yield from (f"  state   {spec}" for spec in self.states)
        yield from (f"  file    {role}: {path}" for role, path in self.files.items())
        for route in self._routes:
            parts = [self.parts[name] for name in dict.fromkeys(step.part for step in route.steps)]
            yield from ("", f"entry point {route.signature.name}{_count(parts)}")
            yield from _indented([*interface_lines(route), *self._batching[route.signature.name]])
            if len(parts) == 1:
                yield from _indented(self._contents(parts[0]))
                continue
            for part in parts:
                weights = f", weights {byte_size(sum(one.nbytes for one in part.weights))}" if part.weights else ""
                before = f" ({part.original_name})" if part.original_name else ""
                yield from ("", f"  part {part.name}{before}{_count([part])}{weights}")
                yield from _indented(_indented([*_tensors(part), *self._contents(part)]))
        if notes := [*self.notes, *change_notes(self._sources)]:
            yield from ("", *note_lines(notes))

    def _contents(self, part: InspectedPart) -> Iterator[str]:
        if part.engine:
            yield f"engine  {part.engine}"
        elif part.opset and self.format != "asset":
            yield f"onnx    opset {part.opset}, IR version {part.ir_version}"
        if self._by == "weight":
            largest_first = sorted(part.weights, key=lambda weight: -weight.nbytes)
            yield from ("", *columns((f"{byte_size(one.nbytes):>9}", one.name) for one in largest_first))
        elif part.operations:
            yield from ("", *_LISTINGS[self._by](part.operations))
        if self.has_precision_plan and part.operations:
            yield from ("", "precision", *_indented(listing.precision_notes(part.operations)))


def _count(parts: list[InspectedPart]) -> str:
    if any(part.operation_count is None for part in parts):
        return ""
    total, shown = sum(part.operation_count or 0 for part in parts), sum(len(part.operations) for part in parts)
    return f": {f'{shown:,} of ' if shown != total else ''}{counted(total, 'op')}"


def _tensors(ends: Signature | InspectedPart) -> Iterator[str]:
    yield from (f"input   {spec}" for spec in ends.inputs)
    yield from (f"output  {one}" + (f", updating {one.updates}" if one.updates else "") for one in ends.outputs)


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
