"""What to try instead of a query that matches nothing."""

from collections.abc import Sequence
from difflib import get_close_matches

from tracemark.debugging.selection import narrow
from tracemark.debuginfo.node_names import failed_nodes, is_message
from tracemark.debuginfo.records import DebugInfoRecord, frames_in
from tracemark.formats.places import Place, same_file

_MOST_SUGGESTED = 3
_LEAST_LIKENESS = 0.75


def suggestion(query: str, records: Sequence[DebugInfoRecord]) -> str | None:
    if "__myl_" in query:
        return "TensorRT has this layer's nodes under Metadata in trtexec's --exportLayerInfo, so paste that too"
    if quoted := failed_nodes(query):
        return f"it has no node named {quoted[0]!r}, so the error may be from another artifact"
    if is_message(query):
        return None
    place = Place.parse(query)
    return _nearby_lines(place, records) if place else _other_reading(query, records)


def _nearby_lines(place: Place, records: Sequence[DebugInfoRecord]) -> str:
    frames = frames_in(records)
    if not (lines := {frame.line for frame in frames if same_file(place.file_name, frame.file_name)}):
        return f"its ops come from {', '.join(sorted({frame.file_name for frame in frames})) or 'no known file'}"
    nearest = sorted(lines, key=lambda line: abs(line - (place.lines or range(0)).start))[:_MOST_SUGGESTED]
    return f"the nearest lines with ops are {', '.join(map(str, sorted(nearest)))}"


def _other_reading(query: str, records: Sequence[DebugInfoRecord]) -> str | None:
    operations = [op for record in records for op in record.operations]
    classes = {one.module_path: one.module_class for op in operations for one in op.origins if one.module_path}
    if any(f".{query}." in f"{path}." for path in classes):
        return f"a module's path starts at the root, so try {'*.' + query!r}"
    if instance := next((path for path, name in classes.items() if f".{name}".endswith(f".{query}")), None):
        return f"that is a class, and a module goes by its path, such as {instance}"
    if narrow(operations, kinds=[query]):
        return "that is a kind of op, and `tracemark inspect --kind` lists those"
    names = {*classes, *(name for op in operations for name in (op.name, *op.outputs))}
    close = get_close_matches(query, sorted(names), _MOST_SUGGESTED, _LEAST_LIKENESS)
    return f"the closest names are {', '.join(close)}" if close else None
