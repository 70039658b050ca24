"""Writes a build as a .tmk asset."""

from tracemark.backends.build import Build, Weight
from tracemark.formats.asset import DATA_LOCATION, AssetWriter, SegmentKind
from tracemark.formats.asset_index import PartEntry
from tracemark.formats.debug_table import encode_debug_table
from tracemark.formats.files import PathLike


def write_asset(build: Build, path: PathLike) -> None:
    writer = AssetWriter()
    segments: dict[Weight, int] = {}

    def place(name: str, weight: Weight) -> tuple[str, int]:
        if weight not in segments:
            segments[weight] = writer.add(SegmentKind.WEIGHT, name, weight.nbytes, weight.read)
        return DATA_LOCATION, writer.segments[segments[weight]].offset

    parts = []
    for name, part in build.parts.items():
        graph = part.with_weights_at(place).SerializeToString()
        parts.append(PartEntry(part.signature, writer.add_bytes(SegmentKind.GRAPH, name, graph)))
    states = [
        (state.spec, writer.add(SegmentKind.WEIGHT, state.spec.name, len(state.initial()), state.initial))
        for state in build.states
    ]
    writer.add_bytes(SegmentKind.DEBUG_TABLE, "debug table", encode_debug_table(build.table))
    writer.write(path, parts, build.routes, states)
