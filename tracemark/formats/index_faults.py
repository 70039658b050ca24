"""Checks that the tables of an asset's index fit its segments and each other."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from tracemark.formats.asset.index import AssetIndex, PartEntry, SegmentKind
from tracemark.formats.consistency import dtype_faults, layout_faults, repeats
from tracemark.formats.dtypes import stored_bytes
from tracemark.signatures.signature import Route


def index_faults(index: AssetIndex) -> Iterator[str]:
    """A segment of an unknown kind is no fault, as long as nothing that is known refers to it."""
    for before, after in pairwise(sorted(index.segments, key=lambda one: (one.offset, one.end))):
        if after.offset < before.end:
            yield f"the segments {before.name!r} and {after.name!r} overlap"
    if not any(segment.kind == SegmentKind.DEBUG_TABLE for segment in index.segments):
        yield "it has no debug table"
    yield from _wiring_faults(index, index.parts, index.routes)
    for spec, number in index.states:
        if not _is_kind(index, number, SegmentKind.WEIGHT) or index.segments[number].length != stored_bytes(spec):
            yield f"no segment holds the state {spec}"
    if other := index.onnx_fallback:
        yield from _wiring_faults(index, other.parts, other.routes)
        if not _is_kind(index, other.debug_table, SegmentKind.DEBUG_TABLE):
            yield "its ONNX fallback has no debug table"


def _wiring_faults(index: AssetIndex, parts: Sequence[PartEntry], routes: Sequence[Route]) -> Iterator[str]:
    yield from repeats("parts", (part.signature.name for part in parts))
    for part in parts:
        if not _is_kind(index, part.segment, SegmentKind.GRAPH if part.engine_settings is None else SegmentKind.PLAN):
            yield f"no segment holds the part {part.signature.name!r}"
    signatures = {part.signature.name: part.signature for part in parts}
    yield from layout_faults(routes, signatures, [spec for spec, _ in index.states])
    yield from dtype_faults(route.signature for route in routes)


def _is_kind(index: AssetIndex, number: int, kind: SegmentKind) -> bool:
    return number < len(index.segments) and index.segments[number].kind == kind
