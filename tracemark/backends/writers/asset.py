"""Writes a build as a .tmk asset."""

from collections.abc import Collection, Mapping

from tracemark.backends.build import Build, Part, Weight
from tracemark.backends.onnx.runtime_versions import oldest_onnxruntime
from tracemark.backends.stripping import with_numbered_parts
from tracemark.formats.artifact import StoredEngine
from tracemark.formats.asset.container import DATA_LOCATION, AssetWriter
from tracemark.formats.asset.index import FileEntry, Needs, OnnxFallback, PartEntry, SegmentKind
from tracemark.formats.debug_table import encode_debug_table
from tracemark.support.files import PathLike
from tracemark.support.staging import Approval


def write_asset(
    build: Build,
    path: PathLike,
    engines: Mapping[str, StoredEngine] | None = None,
    onnx_fallback: Build | None = None,
    approve: Approval | None = None,
) -> None:
    """Write the build as an asset. A part that has one of the `engines` is stored as that, and not as its graph."""
    # A plan has the names of its tensors built in, and a stripped build was numbered with its symbols.
    if not (engines or build.table.records or build.table.build_id):
        build = with_numbered_parts(build)
    writer = AssetWriter()
    segments: dict[Weight, int] = {}

    def place(name: str, weight: Weight) -> tuple[str, int]:
        if weight not in segments:
            segments[weight] = writer.add(SegmentKind.WEIGHT, name, weight.nbytes, weight.read)
        return DATA_LOCATION, writer.segments[segments[weight]].offset

    def add_part(part: Part, engine: StoredEngine | None = None) -> PartEntry:
        name = part.signature.name
        if engine:
            plan = writer.add(SegmentKind.PLAN, name, len(engine.plan()), engine.plan)
            return PartEntry(part.signature, plan, engine.settings)
        graph = part.with_weights_at(place).SerializeToString()
        return PartEntry(part.signature, writer.add_bytes(SegmentKind.GRAPH, name, graph))

    def add_table(of: Build) -> int:
        return writer.add_bytes(SegmentKind.DEBUG_TABLE, "debug table", encode_debug_table(of.table))

    def add_fallback(other: Build) -> OnnxFallback:
        return OnnxFallback(tuple(map(add_part, other.parts.values())), other.routes, add_table(other), _needs(other))

    parts = [add_part(part, (engines or {}).get(name)) for name, part in build.parts.items()]
    states = [
        (state.spec, writer.add(SegmentKind.WEIGHT, state.spec.name, len(state.initial()), state.initial))
        for state in build.states
    ]
    add_table(build)
    fallback = add_fallback(onnx_fallback) if onnx_fallback else None
    files = [
        FileEntry(one.role, one.path, writer.add_bytes(SegmentKind.FILE, one.path, bytes(one.read())))
        for one in build.files
    ]
    writer.write(path, parts, build.routes, states, _needs(build, engines or ()), fallback, approve, files)


def _needs(build: Build, engines: Collection[str] = ()) -> Needs:
    graphs = [part.proto for name, part in build.parts.items() if name not in engines]
    return Needs(oldest_onnxruntime(graphs, build.provider), build.provider) if graphs else Needs()
