"""Reads, writes and validates the index of an asset."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Any

import flatbuffers
import numpy as np

from tracemark.formats.flat_buffers import MeteredBuffer
from tracemark.formats.generated import asset_generated as schema
from tracemark.signatures.signature import (
    Condition,
    Padding,
    Route,
    Rows,
    Signature,
    SizeRange,
    Step,
    TensorSpec,
    stored_bytes,
)
from tracemark.signatures.validation import dtype_faults, layout_faults, repeats
from tracemark.support.json_files import parse_json
from tracemark.support.limits import LARGEST_PACKED_FILES, MIB
from tracemark.support.listed_paths import path_fault

_DIGEST_BYTES = 32
_RELEASE = re.compile(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}")


class SegmentKind(IntEnum):
    WEIGHT = 0
    GRAPH = 1
    DEBUG_TABLE = 2
    PLAN = 3
    FILE = 4


@dataclass(frozen=True, slots=True)
class Segment:
    kind: int
    name: str
    offset: int
    length: int
    sha256: bytes
    crc32: int | None = None

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True, slots=True)
class PartEntry:
    signature: Signature
    segment: int
    engine_settings: Mapping[str, Any] | None = None
    """The settings of an engine, or None when the segment is a graph."""


@dataclass(frozen=True, slots=True)
class FileEntry:
    role: str
    path: str
    segment: int


@dataclass(frozen=True, slots=True)
class Needs:
    """What some graphs ask of ONNX Runtime. Each field is as in `Artifact`, and is not stored when it is empty."""

    oldest_onnxruntime: str = ""
    provider: str = ""


@dataclass(frozen=True, slots=True)
class OnnxFallback:
    parts: tuple[PartEntry, ...]
    routes: tuple[Route, ...]
    debug_table: int
    needs: Needs = Needs()


@dataclass(frozen=True, slots=True)
class AssetIndex:
    """An asset's table of contents. Each state comes with the number of the segment that has its initial value."""

    producer: str
    segments: tuple[Segment, ...]
    parts: tuple[PartEntry, ...]
    routes: tuple[Route, ...]
    states: tuple[tuple[TensorSpec, int], ...]
    onnx_fallback: OnnxFallback | None = None
    needs: Needs = Needs()
    files: tuple[FileEntry, ...] = ()


def encode_index(index: AssetIndex) -> bytes:
    def tensor(spec: TensorSpec) -> Any:
        return schema.TensorT(spec.name, spec.dtype, [str(size) for size in spec.shape], spec.updates)

    def signature(one: Signature) -> Any:
        return schema.SignatureT(
            one.name,
            [tensor(spec) for spec in one.inputs],
            [tensor(spec) for spec in one.outputs],
            [schema.SizeT(size.name, size.lower, size.upper, size.example, size.input) for size in one.sizes],
            [schema.ConditionT(condition.expression, condition.reason) for condition in one.conditions],
            one.rows and rows(one.rows),
        )

    def rows(one: Rows) -> Any:
        pad = one.padding
        padding = pad and schema.PaddingT(list(pad.sizes), pad.mask, pad.marker, pad.real)
        return schema.RowsT(list(one.sizes), one.isolated, padding, one.call_cost)

    def entry_point(route: Route) -> Any:
        steps = [schema.StepT(step.part, list(step.inputs), list(step.outputs)) for step in route.steps]
        return schema.EntryPointT(signature(route.signature), steps)

    def part(one: PartEntry) -> Any:
        settings = None if one.engine_settings is None else json.dumps(one.engine_settings)
        return schema.PartT(signature(one.signature), one.segment, settings)

    def segment(one: Segment) -> Any:
        digest = np.frombuffer(one.sha256, np.uint8)
        return schema.SegmentT(int(one.kind), one.name, one.offset, one.length, digest, one.crc32)

    def needs(one: Needs) -> tuple[str | None, str | None]:
        return one.oldest_onnxruntime or None, one.provider or None

    def fallback(one: OnnxFallback) -> Any:
        wiring = list(map(part, one.parts)), list(map(entry_point, one.routes))
        return schema.OnnxFallbackT(*wiring, one.debug_table, *needs(one.needs))

    asset = schema.AssetT(
        index.producer,
        [segment(one) for one in index.segments],
        [part(one) for one in index.parts],
        [entry_point(route) for route in index.routes],
        [schema.StateT(tensor(spec), segment) for spec, segment in index.states],
        index.onnx_fallback and fallback(index.onnx_fallback),
        *needs(index.needs),
        [schema.FileT(one.role, one.path, one.segment) for one in index.files] or None,
    )
    builder = flatbuffers.Builder()
    builder.Finish(asset.Pack(builder))
    return bytes(builder.Output())


def decode_index(data: memoryview) -> AssetIndex:
    """Decode an index, or raise one of `MALFORMED`. Unlike the generated `AssetT`, stop at the first absent field."""

    def tensor(stored: Any) -> TensorSpec:
        shape = tuple(int(size) if size.isdigit() else size.decode() for size in _each(stored, "Shape"))
        return TensorSpec(stored.Name().decode(), stored.Dtype().decode(), shape, _optional(stored.Updates()))

    def size(stored: Any) -> SizeRange:
        name, input = stored.Name().decode(), _optional(stored.Input())
        return SizeRange(name, stored.Lower(), stored.Upper(), stored.Example(), input)

    def signature(stored: Any) -> Signature:
        return Signature(
            stored.Name().decode(),
            tuple(map(tensor, _each(stored, "Inputs"))),
            tuple(map(tensor, _each(stored, "Outputs"))),
            tuple(map(size, _each(stored, "Sizes"))),
            tuple(Condition(one.Expression().decode(), one.Reason().decode()) for one in _each(stored, "Conditions")),
            stored.Rows() and rows(stored.Rows()),
        )

    def rows(stored: Any) -> Rows:
        pad = stored.Padding()
        padding = pad and Padding(_texts(pad, "Sizes"), pad.Mask().decode(), pad.Marker(), pad.Real())
        return Rows(_texts(stored, "Sizes"), stored.Isolated(), padding, stored.CallCost())

    def step(stored: Any) -> Step:
        return Step(stored.Part().decode(), _texts(stored, "Inputs"), _texts(stored, "Outputs"))

    def route(stored: Any) -> Route:
        return Route(signature(stored.Signature()), tuple(map(step, _each(stored, "Steps"))))

    def part(stored: Any) -> PartEntry:
        settings = None if (text := stored.EngineSettings()) is None else dict(parse_json(text).items())
        return PartEntry(signature(stored.Signature()), stored.Segment(), settings)

    def segment(stored: Any) -> Segment:
        digest = stored.Sha256AsNumpy()[:_DIGEST_BYTES].tobytes()
        return Segment(stored.Kind(), stored.Name().decode(), stored.Offset(), stored.Length(), digest, stored.Crc32())

    def wiring(stored: Any) -> tuple[tuple[PartEntry, ...], tuple[Route, ...]]:
        return tuple(map(part, _each(stored, "Parts"))), tuple(map(route, _each(stored, "EntryPoints")))

    def needs(stored: Any) -> Needs:
        return Needs(_optional(stored.OldestOnnxruntime()) or "", _optional(stored.Provider()) or "")

    asset = schema.Asset.GetRootAs(MeteredBuffer(data))
    fallback = asset.OnnxFallback()
    return AssetIndex(
        asset.Producer().decode(),
        tuple(map(segment, _each(asset, "Segments"))),
        *wiring(asset),
        tuple((tensor(stored.Tensor()), stored.Segment()) for stored in _each(asset, "States")),
        fallback and OnnxFallback(*wiring(fallback), fallback.DebugTable(), needs(fallback)),
        needs(asset),
        tuple(FileEntry(one.Role().decode(), one.Path().decode(), one.Segment()) for one in _each(asset, "Files")),
    )


def index_faults(index: AssetIndex) -> Iterator[str]:
    """Yield the ways in which an index does not fit its segments or itself. Unused segments may be of any kind."""
    for before, after in pairwise(sorted(index.segments, key=lambda one: (one.offset, one.end))):
        if after.offset < before.end:
            yield f"the segments {before.name!r} and {after.name!r} overlap"
    if not any(segment.kind == SegmentKind.DEBUG_TABLE for segment in index.segments):
        yield "it has no debug table"
    yield from _wiring_faults(index, index.parts, index.routes)
    yield from _needs_faults(index.needs)
    yield from _file_faults(index)
    for spec, number in index.states:
        if not _is_kind(index, number, SegmentKind.WEIGHT) or index.segments[number].length != stored_bytes(spec):
            yield f"no segment holds the state {spec}"
    if other := index.onnx_fallback:
        yield from _wiring_faults(index, other.parts, other.routes)
        yield from _needs_faults(other.needs)
        if not _is_kind(index, other.debug_table, SegmentKind.DEBUG_TABLE):
            yield "its ONNX fallback has no debug table"


def _each(table: Any, vector: str) -> Iterator[Any]:
    return map(getattr(table, vector), range(getattr(table, f"{vector}Length")()))


def _texts(table: Any, vector: str) -> tuple[str, ...]:
    return tuple(text.decode() for text in _each(table, vector))


def _optional(text: bytes | None) -> str | None:
    return None if text is None else text.decode()


def _wiring_faults(index: AssetIndex, parts: Sequence[PartEntry], routes: Sequence[Route]) -> Iterator[str]:
    yield from repeats("parts", (part.signature.name for part in parts))
    for part in parts:
        if not _is_kind(index, part.segment, SegmentKind.GRAPH if part.engine_settings is None else SegmentKind.PLAN):
            yield f"no segment holds the part {part.signature.name!r}"
    signatures = {part.signature.name: part.signature for part in parts}
    yield from layout_faults(routes, signatures, [spec for spec, _ in index.states])
    yield from dtype_faults(route.signature for route in routes)


def _needs_faults(needs: Needs) -> Iterator[str]:
    # Both are quoted in messages, and one in a command that the user may paste.
    if needs.oldest_onnxruntime and not _RELEASE.fullmatch(needs.oldest_onnxruntime):
        yield f"{needs.oldest_onnxruntime!r:.50} is not a release of ONNX Runtime"
    if needs.provider and not needs.provider.isidentifier():
        yield f"{needs.provider!r:.50} is not the name of a provider"


def _file_faults(index: AssetIndex) -> Iterator[str]:
    # The runtime copies each file into memory, and may write it to a folder.
    names: dict[str, str] = {}
    for file in index.files:
        name = file.path.partition("/")[0]
        if fault := path_fault(file.path):
            yield f"the path {file.path!r:.80} {fault}"
        if not _is_kind(index, file.segment, SegmentKind.FILE):
            yield f"no segment holds the file {file.path!r}"
        if names.setdefault(file.role, name) != name:
            yield f"the role {file.role!r} is more than one file or folder"
    yield from repeats("files", (f"{file.role}: {file.path}" for file in index.files))
    if sum(index.segments[file.segment].length for file in index.files) > LARGEST_PACKED_FILES:
        yield f"its files are over the limit of {LARGEST_PACKED_FILES // MIB} MiB"


def _is_kind(index: AssetIndex, number: int, kind: SegmentKind) -> bool:
    return number < len(index.segments) and index.segments[number].kind == kind
