"""Reads and writes the debug table that debug_table.fbs specifies.

The table holds an artifact's debug records. Stripping moves it to a symbol file, as does building an engine, and a
build id ties the two together.
"""

import json
import struct
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, Generic, TypeVar

import flatbuffers
import numpy as np

from tracemark.debuginfo.locations import Origin, Position, SourceLocation
from tracemark.debuginfo.records import DebugInfoRecord, Metadata, OperationRecord, metadata_entries
from tracemark.debuginfo.source_files import SourceFile
from tracemark.errors import ArtifactError
from tracemark.formats.flat_buffers import MALFORMED, MeteredBuffer, malformation
from tracemark.formats.generated import debug_table_generated as schema
from tracemark.support.file_kinds import kind_note
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.json_files import check_version, parse_json
from tracemark.support.limits import (
    DEEPEST_JSON,
    LARGEST_DEBUG_TABLE,
    MIB,
    MOST_ITEMS,
    MOST_PARTS,
    MOST_VALUES,
    check_count,
    check_size,
)

BUILD_ID_DIGITS = 32

_MAGIC = b"TMKD"
_VERSION = 1
_HEADER = struct.Struct("<4sI")
_INPUT_BYTES = MIB // 64
"""The bytes inflated in one step. zlib expands by a thousand at most, so a step cannot go far past the limit."""

_FRAME_COLUMNS = ("fileName", "function", "line", "column", "endLine", "endColumn", "caller")
_ORIGIN_COLUMNS = ("torchOp", "fxNode", "modulePath", "moduleClass", "position", "frame")
_OPERATION_COLUMNS = ("name", "kind", "metadata")
_SOURCE_COLUMNS = ("fileName", "sha256")
_HIDDEN_COLUMNS = ("key", "text")

_Key = TypeVar("_Key", bound=Hashable)
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class DebugTable:
    records: tuple[DebugInfoRecord, ...] = ()
    sources: Mapping[str, SourceFile] = field(default_factory=dict)
    hidden: Mapping[str, str] = field(default_factory=dict)
    """The text that stripping took out: weights' own names by their new ones, and conditions' reasons by expression."""
    build_id: str = ""
    precision_plan: str = ""
    plan_sha256: str = ""


def encode_debug_table(contents: DebugTable) -> bytes:
    encoder = _Encoder()
    table: Any = schema.DebugTableT(graphs=[encoder.graph(record) for record in contents.records])
    table.buildId, table.precisionPlan = contents.build_id, contents.precision_plan
    table.planSha256 = contents.plan_sha256 or None
    table.sources = encoder.sources(contents.sources)
    hidden = [(encoder.strings[key], encoder.strings[text]) for key, text in contents.hidden.items()]
    table.hidden = _set_columns(schema.HiddenT(), _HIDDEN_COLUMNS, hidden)
    table.frames = _set_columns(schema.FramesT(), _FRAME_COLUMNS, list(encoder.frames))
    table.origins = _set_columns(schema.OriginsT(), _ORIGIN_COLUMNS, list(encoder.origins))
    # A file name that is not valid UTF-8 reaches Python with lone surrogates.
    encoded = [text.encode(errors="backslashreplace") for text in encoder.strings]
    table.strings = np.frombuffer(b"".join(encoded), dtype=np.uint8)
    table.stringLengths = np.array([len(text) for text in encoded], dtype="<u4")
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder))
    return _HEADER.pack(_MAGIC, _VERSION) + zlib.compress(builder.Output())


def decode_debug_table(data: bytes | memoryview) -> DebugTable:
    if not _MAGIC.startswith(data[: len(_MAGIC)]) or not data:
        raise ArtifactError(f"the bytes are not a Tracemark debug table{kind_note(data)}")
    if len(data) < _HEADER.size:
        raise ArtifactError("the debug table is damaged: it is cut short")
    check_version("the debug table", _HEADER.unpack_from(data)[1], _VERSION)
    try:
        return _decode(_bounded_table(memoryview(data)[_HEADER.size :]))
    except MALFORMED as error:
        raise ArtifactError(f"the debug table is damaged: {malformation(error)}") from error


def table_bytes(table: bytes | DebugTable) -> bytes:
    return table if isinstance(table, bytes) else encode_debug_table(table)


def read_symbols(path: PathLike) -> DebugTable:
    stored = map_file(path)
    try:
        return decode_debug_table(stored)
    except ArtifactError as error:
        raise ArtifactError(f"{path_text(path)} cannot be read as a symbol file: {error}") from error


def check_build(symbols: PathLike, table: DebugTable, artifact: str, build_id: str) -> None:
    """Raise an ArtifactError unless a symbol file's table has the artifact's build id."""
    if table.build_id != build_id:
        theirs = table.build_id or "missing"
        raise ArtifactError(
            f"{path_text(symbols)} is from another build: its id is {theirs}, {artifact} has {build_id}"
        )


class _Encoder:
    def __init__(self) -> None:
        self.strings: _Interner[str] = _Interner()
        self.frames: _Interner[tuple[int, ...]] = _Interner()
        self.origins: _Interner[tuple[int, ...]] = _Interner()
        self._stack = _once_for_each_object(self._intern_stack)
        self._origin = _once_for_each_object(self._intern_origin)
        self._member = _once_for_each_object(self._json_member)

    def _intern_stack(self, stack: tuple[SourceLocation, ...]) -> int:
        caller = 0
        for frame in reversed(stack):
            names = self.strings[frame.file_name], self.strings[frame.function]
            caller = 1 + self.frames[*names, frame.line, frame.column, frame.end_line, frame.end_column, caller]
        return caller

    def _json_member(self, entry: Metadata) -> str:
        return json.dumps({entry.key: entry.value.plain()})[1:-1]

    def _metadata(self, entries: tuple[Metadata, ...]) -> int:
        return self.strings["{" + ", ".join(map(self._member, entries)) + "}"]

    def _intern_origin(self, origin: Origin) -> int:
        texts = origin.torch_op, origin.fx_node, origin.module_path, origin.module_class, origin.position.value
        return self.origins[*[self.strings[text] for text in texts], self._stack(origin.call_stack)]

    def graph(self, record: DebugInfoRecord) -> Any:
        operations, strings = record.operations, self.strings
        rows = [(strings[op.name], strings[op.kind], self._metadata(op.metadatas)) for op in operations]
        graph = _set_columns(schema.OperationsT(record.identifier), _OPERATION_COLUMNS, rows)
        graph.outputs = _pack_lists([[strings[name] for name in op.outputs] for op in operations])
        graph.origins = _pack_lists([[self._origin(origin) for origin in op.origins] for op in operations])
        return graph

    def sources(self, files: Mapping[str, SourceFile]) -> Any:
        rows = [(self.strings[name], self.strings[file.sha256]) for name, file in files.items()]
        sources = _set_columns(schema.SourcesT(), _SOURCE_COLUMNS, rows)
        sources.lineNumbers = _pack_lists([list(file.lines) for file in files.values()])
        sources.lineTexts = _pack_lists([[self.strings[text] for text in one.lines.values()] for one in files.values()])
        return sources


class _Interner(dict[_Key, int], Generic[_Key]):
    """A dict that numbers its keys in the order they are first looked up."""

    def __missing__(self, key: _Key) -> int:
        self[key] = len(self)
        return self[key]


def _once_for_each_object(function: Callable[[_Key], _Result]) -> Callable[[_Key], _Result]:
    """Cache a function by the identity of its argument, which must stay alive. Records are slow to hash."""
    known: dict[int, _Result] = {}

    def remembering(key: _Key) -> _Result:
        if id(key) not in known:
            known[id(key)] = function(key)
        return known[id(key)]

    return remembering


def _set_columns(table: Any, names: Sequence[str], rows: Sequence[Sequence[int]]) -> Any:
    columns = np.array(rows, dtype="<u4").reshape(len(rows), len(names)).T
    for name, column in zip(names, columns, strict=True):
        setattr(table, name, np.ascontiguousarray(column))
    return table


def _pack_lists(lists: Sequence[Sequence[int]]) -> Any:
    counts = np.array([len(items) for items in lists], dtype="<u4")
    return schema.ListsT(counts, np.array([item for items in lists for item in items], dtype="<u4"))


def _bounded_table(compressed: memoryview) -> Any:
    """Inflate a table to the generated `DebugTableT`. Raise ValueError if it is too large to build records from."""
    root = schema.DebugTable.GetRootAs(_inflated(compressed))
    check_count("parts", root.GraphsLength(), MOST_PARTS)
    table = schema.DebugTableT.InitFromObj(root)
    check_count("ops", sum(len(graph.name) for graph in table.graphs), MOST_ITEMS)
    rows = table.frames.caller, table.origins.frame, table.sources.fileName, table.hidden.key
    check_count("frames, origins, files or hidden names", max(map(len, rows)), MOST_ITEMS)
    check_count("strings", len(table.stringLengths), MOST_VALUES)
    lists = [(one, graph.name) for graph in table.graphs for one in (graph.outputs, graph.origins)]
    lists += [(one, table.sources.fileName) for one in (table.sources.lineNumbers, table.sources.lineTexts)]
    check_count("links", sum(len(one.items) for one, _ in lists) + _stack_entries(table.frames.caller), MOST_VALUES)
    if table.stringLengths.sum(dtype=int) != len(table.strings) or any(
        len(one.counts) != len(owners) or one.counts.sum(dtype=int) != len(one.items) for one, owners in lists
    ):
        raise ValueError("its lists do not have the lengths that it gives")
    return table


def _inflated(compressed: memoryview) -> MeteredBuffer:
    stream, buffer = zlib.decompressobj(), MeteredBuffer()
    for start in range(0, len(compressed), _INPUT_BYTES):
        try:
            buffer += stream.decompress(compressed[start : start + _INPUT_BYTES])
        except zlib.error as error:
            raise ValueError(f"it cannot be inflated ({str(error).rpartition(': ')[2]})") from error
        check_size("it", len(buffer), LARGEST_DEBUG_TABLE)
        if stream.unused_data:
            raise ValueError("other bytes follow its end")
    if not stream.eof:
        raise ValueError("it is cut short")
    return buffer


def _stack_entries(callers: Any) -> int:
    """Count the entries of all call stacks. Each is held whole, so a chain of frames takes its length squared."""
    depths = [0]
    for caller in callers.tolist():
        depths.append(depths[caller] + 1)
    return sum(depths)


def _decode(table: Any) -> DebugTable:
    strings = [text.decode() for text in _split(table.strings.tobytes(), table.stringLengths)]
    stacks: list[tuple[SourceLocation, ...]] = [()]
    for file_name, function, line, column, end_line, end_column, caller in _get_rows(table.frames, _FRAME_COLUMNS):
        frame = SourceLocation(strings[file_name], line, column, end_line, end_column, strings[function])
        stacks.append((frame, *stacks[caller]))
    origins = [
        Origin(strings[op], strings[node], strings[path], strings[owner], stacks[frame], Position(strings[position]))
        for op, node, path, owner, position, frame in _get_rows(table.origins, _ORIGIN_COLUMNS)
    ]
    metadata = cache(lambda index: _decode_metadata(strings[index]))

    def operations(graph: Any) -> Iterable[OperationRecord]:
        outputs = _split([strings[index] for index in graph.outputs.items.tolist()], graph.outputs.counts)
        sources = _split([origins[index] for index in graph.origins.items.tolist()], graph.origins.counts)
        for op_id, (name, kind, entries) in enumerate(_get_rows(graph, _OPERATION_COLUMNS)):
            yield OperationRecord(
                op_id, strings[name], strings[kind], tuple(outputs[op_id]), tuple(sources[op_id]), metadata(entries)
            )

    return DebugTable(
        tuple(DebugInfoRecord(graph.identifier.decode(), tuple(operations(graph))) for graph in table.graphs),
        _decode_sources(table.sources, strings),
        {strings[key]: strings[text] for key, text in _get_rows(table.hidden, _HIDDEN_COLUMNS)},
        table.buildId.decode(),
        table.precisionPlan.decode(),
        (table.planSha256 or b"").decode(),
    )


def _decode_metadata(text: str) -> tuple[Metadata, ...]:
    # Nearly all are too short to be deep, and there is one for each op.
    is_shallow = text.count("[") + text.count("{") < DEEPEST_JSON
    stored = json.loads(text) if is_shallow else parse_json(text.encode())
    held = stored.get("fx_values", [])
    if type(held) is not list or not all(type(one) is list and set(map(type, one)) <= {str} for one in held):
        raise ValueError("an op's fx_values are not lists of names")
    return metadata_entries(stored)


def _decode_sources(sources: Any, strings: Sequence[str]) -> dict[str, SourceFile]:
    numbers = _split(sources.lineNumbers.items.tolist(), sources.lineNumbers.counts)
    texts = _split([strings[index] for index in sources.lineTexts.items.tolist()], sources.lineTexts.counts)
    return {
        strings[name]: SourceFile(strings[digest], dict(zip(numbers[row], texts[row], strict=True)))
        for row, (name, digest) in enumerate(_get_rows(sources, _SOURCE_COLUMNS))
    }


def _get_rows(table: Any, names: Sequence[str]) -> Iterable[tuple[int, ...]]:
    columns = [getattr(table, name) for name in names]
    if len(set(map(len, columns))) > 1:
        raise ValueError("its columns differ in length")
    return zip(*(column.tolist() for column in columns), strict=True)


def _split(items: Any, counts: Any) -> list[Any]:
    ends = list(accumulate(counts.tolist()))
    return [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
