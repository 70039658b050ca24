"""Finds which source a node or a kernel came from, and which nodes a piece of source became."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from functools import partial

from tracemark.debugging.explaining.explanation import Explanation, Match
from tracemark.debugging.reading import read_artifact
from tracemark.debugging.selection import narrow
from tracemark.debugging.sources import Sources
from tracemark.debuginfo.locations import Place, same_file
from tracemark.debuginfo.node_names import Mentions, failed_kind, failed_nodes, is_message
from tracemark.debuginfo.records import DebugInfoRecord, OperationRecord, frames_in
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact, StoredGraph
from tracemark.formats.bundle.engine_files import region_metadata
from tracemark.formats.onnx.graph import OnnxGraph
from tracemark.support.files import PathLike

_MOST_SUGGESTED = 3
_LEAST_LIKENESS = 0.75
_PRINTED_PLACE = re.compile(r"[^\s'\"(]+\.py:\d+(?::\d+)?")
_TRACEBACK_LINE = re.compile(r'(?<=\.py)", line (?=\d)')
_LONGEST_QUOTED = 80
_BETWEEN_ENDS = "TensorRT names only the ends of a fused region; these are the ops that lie between them"
_BY_NAME = "found by name alone; if the engine fused others with them, those are not listed"


def explain(
    artifact: PathLike,
    query: str,
    *,
    entrypoint: str | None = None,
    symbols: PathLike | None = None,
    source_roots: Sequence[PathLike] = (),
) -> Explanation:
    """Find the source that a piece of an artifact came from, or the ops that a piece of source became.

    `query` is the name of a node, a tensor or a kernel, an FX node such as `%linear_3`, an engine's error message, a
    place such as `file.py:42`, or a module's path. If nothing matches, `UsageError` is raised. Only a name that ONNX
    Runtime made up needs the model loaded. Every entry point is searched unless `entrypoint` names one. `symbols` is
    the symbol file of a stripped artifact. `source_roots` are more folders to search for source files.
    """
    if not isinstance(query, str) or not (query := query.strip()):
        raise UsageError("the query must be text: a node, a tensor, an error message, file.py:42 or a module's path")
    contents = read_artifact(artifact, symbols, verify=False)
    records = contents.records()
    parts = records if entrypoint is None else dict.fromkeys(step.part for step in contents.route(entrypoint).steps)
    searches = [_Search(contents, part, query) for part in parts if part in records]
    is_about_source = any(search.is_about_source() for search in searches)
    stages: list[Callable[[_Search], Iterator[Match]]] = [_Search.recorded, _Search.whole_part, _Search.operands]
    stages += [] if is_about_source else [partial(_Search.kernels, searches=searches), _Search.mentioned]
    for stage in stages:
        if matches := tuple(match for search in searches for match in stage(search)):
            return Explanation(query, matches, Sources(contents.table, source_roots), len(contents.parts) > 1)
    shown = query if len(query) <= _LONGEST_QUOTED else f"{query[:_LONGEST_QUOTED]}..."
    hint = _suggestion(query, [search.record for search in searches])
    raise UsageError(f"nothing in {contents.path} matches {shown!r}" + (f"; {hint}" if hint else ""))


class _Search:
    """The search for one query in one part, in stages of which each costs more than the one before."""

    def __init__(self, artifact: Artifact, part: str, query: str) -> None:
        self._artifact, self._part, self._query = artifact, part, query
        self.record = artifact.records()[part]
        self._mentions = Mentions(self.record)
        self._spellings = [query, *(alias for alias, name in artifact.table.hidden.items() if name == query)]
        self._place = None if is_message(query) else Place.parse(query)

    def is_about_source(self) -> bool:
        """Return whether the query reads as a place or a module, even one that has no ops."""
        paths = {origin.module_path for op in self.record.operations for origin in op.origins}
        steps = {step for path in paths if path for step in path.split(".")}
        is_path = not is_message(self._query) and self._query.partition(".")[0] in {*steps, "*"}
        return self._place is not None or is_path

    def recorded(self) -> Iterator[Match]:
        query, operations = self._query, self.record.operations
        if op := self._mentions.nodes.get(query):
            yield Match("node", query, self._part, (op,))
        elif op := next(filter(None, map(self._mentions.tensors.get, self._spellings)), None):
            yield Match("tensor", query, self._part, (op,))
        if query.startswith("%") and (found := [op for op in operations if _is_from_fx_node(op, query[1:])]):
            yield Match("fx node", query, self._part, tuple(found))
        if self._place and (found := narrow(operations, lines=[query])):
            yield Match("line", query, self._part, tuple(found))
        if found := narrow(operations, modules=[query]):
            yield Match("module", query, self._part, tuple(found))

    def whole_part(self) -> Iterator[Match]:
        if self._part in self._spellings and len(self._artifact.parts) > 1:
            yield Match("part", self._query, self._part, self.record.operations)

    def operands(self) -> Iterator[Match]:
        """Match an input or a weight, which no op makes, to the ops that read it."""
        if self._place or is_message(self._query) or (stored := self._graph()) is None:
            return
        if readers := OnnxGraph(stored.model).readers(*self._spellings):
            found = (self._mentions.tensors.get(name) for node in readers for name in node.outputs[:1])
            yield Match("operand", self._query, self._part, tuple(filter(None, found)))

    def kernels(self, searches: Sequence["_Search"]) -> Iterator[Match]:
        """Match a name from ONNX Runtime's profile, or each node that its error quotes.

        The graph is loaded only for a name that none of the `searches` finds in its records.
        """
        for name in failed_nodes(self._query) or ([] if is_message(self._query) else [self._query]):
            name = name.removesuffix("_kernel_time")
            if op := self._node(name):
                yield Match("node", name, self._part, (op,))
            elif not any(search._node(name) for search in searches) and self._graph() is not None:
                # This imports ONNX Runtime, which the other queries must not wait for.
                from tracemark.debugging.explaining.kernel_queries import kernel_matches

                yield from kernel_matches(self._artifact, self._part, name)

    def mentioned(self) -> Iterator[Match]:
        """Match the nodes or lines that are named in a TensorRT message or layer, a traceback or one of our errors."""
        query = f"{self._query} {region_metadata(self._artifact.parts[self._part], self._query)}"
        if found := self._mentions.operations(" ".join(failed_nodes(query)) or query):
            note = "" if "[ONNX Layer:" in query else _BETWEEN_ENDS if "ForeignNode[" in query else _BY_NAME
            yield Match("mention", self._query, self._part, tuple(found), note=note)
            return
        for place in dict.fromkeys(_PRINTED_PLACE.findall(_TRACEBACK_LINE.sub(":", query))):
            if found := narrow(self.record.operations, lines=[place]):
                yield Match("line", place, self._part, tuple(found))

    def _node(self, name: str) -> OperationRecord | None:
        op = self._mentions.nodes.get(name)
        return op if op and failed_kind(self._query, name) in (None, op.kind) else None

    def _graph(self) -> StoredGraph | None:
        """Return the part's graph. An engine has none, and neither has an ONNX file that came without its weights."""
        try:
            return self._artifact.parts[self._part].graph()
        except ArtifactError:
            return None


def _is_from_fx_node(op: OperationRecord, name: str) -> bool:
    return any(origin.fx_node == name for origin in op.origins)


def _suggestion(query: str, records: Sequence[DebugInfoRecord]) -> str | None:
    """Return what to try instead of a query that matches nothing."""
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
