"""Reads and writes an asset: the `.tmk` file that asset.fbs specifies, with an index and then aligned segments."""

import hashlib
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, PackedFile, State, StoredEngine, StoredGraph, StoredPart
from tracemark.formats.asset.index import (
    AssetIndex,
    FileEntry,
    Needs,
    OnnxFallback,
    PartEntry,
    Segment,
    SegmentKind,
    decode_index,
    encode_index,
    index_faults,
)
from tracemark.formats.flat_buffers import MALFORMED, malformation
from tracemark.formats.onnx.graph import check_inputs_and_outputs
from tracemark.formats.onnx.weights import check_external_data
from tracemark.signatures.signature import Route, TensorSpec
from tracemark.support.file_kinds import kind_note
from tracemark.support.files import PathLike, map_file, path_text, replacing
from tracemark.support.json_files import check_version
from tracemark.support.limits import LARGEST_INDEX, check_size
from tracemark.support.mapped_files import Digest, check_digests, mapped_files, unchanged
from tracemark.support.staging import Approval
from tracemark.support.threads import background_writer
from tracemark.version import VERSION

DATA_LOCATION = "data"
"""The file name under which an asset's graphs refer to its data area."""

_MAGIC = b"TMKA"
_VERSION = 1
_HEADER = struct.Struct("<4sIQ32s")
HEADER_BYTES = _HEADER.size
_DATA_ALIGNMENT = 4096
_SEGMENT_ALIGNMENT = 64


class AssetWriter:
    """A writer that lays segments out first, and reads their contents only while writing, one at a time."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._contents: list[Callable[[], bytes | memoryview]] = []

    def add(self, kind: SegmentKind, name: str, length: int, content: Callable[[], bytes | memoryview]) -> int:
        """Reserve a segment and return its index."""
        end = self.segments[-1].end if self.segments else 0
        self.segments.append(_with_digests(Segment(kind, name, align(end, _SEGMENT_ALIGNMENT), length, b""), b""))
        self._contents.append(content)
        return len(self.segments) - 1

    def add_bytes(self, kind: SegmentKind, name: str, content: bytes) -> int:
        return self.add(kind, name, len(content), lambda: content)

    def write(
        self,
        path: PathLike,
        parts: Sequence[PartEntry],
        routes: Sequence[Route],
        states: Sequence[tuple[TensorSpec, int]],
        needs: Needs | None = None,
        onnx_fallback: OnnxFallback | None = None,
        approve: Approval | None = None,
        files: Sequence[FileEntry] = (),
    ) -> None:
        producer, segments = f"tracemark {VERSION}", tuple(self.segments)
        index = AssetIndex(
            producer,
            segments,
            tuple(parts),
            tuple(routes),
            tuple(states),
            onnx_fallback,
            needs or Needs(),
            tuple(files),
        )
        # Digests have a fixed size, so the index's length is known before they are.
        data_start = align(_HEADER.size + len(encode_index(index)), _DATA_ALIGNMENT)
        with replacing(path, approve) as file:
            with background_writer(file, sum(segment.length for segment in self.segments)) as writer:
                written = []
                for segment, read in zip(self.segments, self._contents, strict=True):
                    writer.seek(data_start + segment.offset)
                    written.append(writer.write_hashed(read(), partial(_with_digests, segment)))
            encoded = encode_index(replace(index, segments=tuple(one.result() for one in written)))
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, _VERSION, len(encoded), hashlib.sha256(encoded).digest()) + encoded)


@dataclass(frozen=True)
class Asset:
    """An opened asset, whose header and index have been checked."""

    path: str
    index: AssetIndex
    file: memoryview
    index_end: int

    @property
    def data(self) -> memoryview:
        """The area after the index, which holds the segments."""
        return self.file[align(self.index_end, _DATA_ALIGNMENT) :]

    def read(self, number: int) -> memoryview:
        """Return a segment's bytes, checked against its digest."""
        digest, *_ = self._digests(self.index.segments[number])
        with unchanged(mapped_files([self.file])):
            digest.check(self.file)
        return self.file[digest.start : digest.end]

    def check_every_byte(self, quickly: bool = False) -> None:
        """Check the segments and all that is around them. To do it `quickly` is to use a CRC-32 where there is one."""
        digests = map(self._digests, self.index.segments)
        check_digests(self.file, [one for own in digests for one in (own[-1:] if quickly else own)])
        data, end = self.data, 0
        gaps = [self.file[self.index_end : len(self.file) - len(data)]]
        for segment in sorted(self.index.segments, key=lambda one: one.offset):
            gaps.append(data[end : segment.offset])
            end = max(end, segment.end)
        if any(np.frombuffer(gap, np.uint8).any() for gap in gaps):
            raise ArtifactError(f"{self.path} is damaged: the padding between its segments is not all zeros")
        if extra := len(data) - end:
            raise ArtifactError(f"{self.path} is damaged: it goes on for {extra:,} bytes after its last segment")

    def as_artifact(self) -> Artifact:
        artifact = self._artifact(self.index, self._debug_table())
        if (other := self.index.onnx_fallback) is None:
            return artifact
        return replace(artifact, onnx_fallback=partial(self._artifact, other, other.debug_table))

    def _artifact(self, wiring: AssetIndex | OnnxFallback, debug_table: int) -> Artifact:
        parts = {one.signature.name: self._part(one) for one in wiring.parts}
        states = tuple(State(spec, partial(self.read, segment)) for spec, segment in self.index.states)
        table = bytes(self.read(debug_table))
        files = tuple(PackedFile(one.role, one.path, partial(self.read, one.segment)) for one in self.index.files)
        needs = asdict(wiring.needs)
        return Artifact(self.path, "asset", wiring.routes, parts, states, table, packed_files=files, **needs)

    def _part(self, part: PartEntry) -> StoredPart:
        if part.engine_settings is None:
            return StoredPart(part.signature, partial(self._graph, part))
        engine = StoredEngine(partial(self.read, part.segment), part.engine_settings)
        return StoredPart.of_engine(self.path, part.signature, engine)

    def _graph(self, part: PartEntry) -> StoredGraph:
        graph = StoredGraph(bytes(self.read(part.segment)), {DATA_LOCATION: self.data}, source=self.path)
        try:
            check_inputs_and_outputs(graph.model, part.signature)
            check_external_data(graph)
        except ValueError as error:
            raise ArtifactError(f"{self.path} is damaged: in the graph {part.signature.name!r}, {error}") from error
        return graph

    def _digests(self, segment: Segment) -> list[Digest]:
        """Return a segment's digests, with the strongest first and the quickest last."""
        start = align(self.index_end, _DATA_ALIGNMENT) + segment.offset
        fault = f"{self.path} is damaged: segment {segment.name!r} does not match its digest"
        return [
            Digest(start, start + segment.length, one, fault)
            for one in (segment.sha256, segment.crc32)
            if one is not None
        ]

    def _debug_table(self) -> int:
        return [segment.kind for segment in self.index.segments].index(SegmentKind.DEBUG_TABLE)


def is_asset(path: PathLike) -> bool:
    """Return whether a file starts as an asset does. One cut short there counts, so that it is reported as damaged."""
    return _MAGIC.startswith(map_file(path)[: len(_MAGIC)])


def open_asset(path: PathLike) -> Asset:
    name, file = path_text(path), map_file(path)
    if not _MAGIC.startswith(file[: len(_MAGIC)]):
        raise ArtifactError(f"{name} is not a Tracemark asset{kind_note(file)}")
    _require_bytes(name, file, _HEADER.size)
    _, version, length, digest = _HEADER.unpack_from(file)
    check_version(name, version, _VERSION)
    index_end = _HEADER.size + length
    try:
        check_size("it", length, LARGEST_INDEX)
        _require_bytes(name, file, index_end)
        if hashlib.sha256(encoded := file[_HEADER.size : index_end]).digest() != digest:
            raise ArtifactError(f"{name} is damaged: its index does not match its digest")
        index = decode_index(encoded)
    except MALFORMED as error:
        raise ArtifactError(f"{name} is damaged: its index cannot be read, as {malformation(error)}") from error
    data_start = align(index_end, _DATA_ALIGNMENT)
    _require_bytes(name, file, data_start + max((segment.end for segment in index.segments), default=0))
    if fault := next(index_faults(index), None):
        raise ArtifactError(f"{name} is damaged: {fault}")
    return Asset(name, index, file, index_end)


def align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _with_digests(segment: Segment, content: bytes | memoryview) -> Segment:
    crc32 = zlib.crc32(content) if segment.kind == SegmentKind.WEIGHT else None
    return replace(segment, sha256=hashlib.sha256(content).digest(), crc32=crc32)


def _require_bytes(name: str, file: memoryview, needed: int) -> None:
    if len(file) < needed:
        raise ArtifactError(f"{name} is cut short: it has {len(file):,} bytes, and needs at least {needed:,}")
