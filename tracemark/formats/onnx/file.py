"""Opens an ONNX file without importing onnx and without copying its weights."""

import base64
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path, PurePosixPath

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, StoredGraph, StoredPart
from tracemark.formats.onnx import schema
from tracemark.formats.onnx.graph import check_inputs_and_outputs
from tracemark.formats.onnx.protobuf import Field, Message, fields, pair_field, string_pair, whole_field
from tracemark.formats.onnx.weights import data_extents, external_tensors
from tracemark.signatures.signature import Route, Signature
from tracemark.signatures.validation import dtype_faults, signature_faults
from tracemark.support.file_kinds import FileKind, kind_note
from tracemark.support.files import PathLike, map_file, path_text, reading
from tracemark.support.json_files import VERSION_KEY, check_version, from_json, parse_json
from tracemark.support.limits import MOST_MODEL_FIELDS
from tracemark.support.mapped_files import Digest, check_digests, mapped_files, require_same, unchanged

_DEBUG_TABLE = "tracemark.debug_table"
_SIGNATURE = "tracemark.signature"
_CHECKSUM = "tracemark.crc32"
"""The key in a weight's `metadata_props` for its CRC-32 and length. It is ignored once a tool resizes the weight."""
METADATA_KEYS = (_SIGNATURE, _DEBUG_TABLE)
_VERSION = 1
"""The version of the signature, and of what the graph and its other metadata mean. The debug table has its own."""

_FIRST_TAG = schema.MODEL_IR_VERSION << 3
"""The first byte of every ONNX file, since all writers start with `ir_version`."""
_LOCATED_EXTERNALLY = bytes([schema.TENSOR_DATA_LOCATION << 3, 1])

_LARGEST_KEPT_INLINE = 8192
KERNEL_ALIGNMENT = 16
"""Kernels can read a weight where it lies if its place in the file is a multiple of this."""


class ForeignOnnx(ArtifactError):
    """The file is ONNX, but Tracemark did not write it."""


def encode_metadata(signature: Signature, debug_table: bytes) -> dict[str, str]:
    """Return the entries that Tracemark adds to a model's `metadata_props`."""
    return {
        _SIGNATURE: json.dumps({VERSION_KEY: _VERSION, **asdict(signature)}, separators=(",", ":")),
        _DEBUG_TABLE: base64.b64encode(debug_table).decode(),
    }


def checksum_field(crc32: int, length: int) -> bytes:
    """Return the field that adds a checksum to a weight's encoded tensor. Its size does not depend on `crc32`."""
    return pair_field(schema.TENSOR_METADATA, _CHECKSUM, f"{crc32:08x} {length}")


def open_onnx(path: PathLike, verify: bool = True) -> Artifact:
    """Open an ONNX file that Tracemark wrote. With `verify`, reading the graph checks the weights' checksums."""
    with reading(path) as opened:
        status = os.fstat(opened.fileno())
    name, file = path_text(path), map_file(path)
    metadata = _model_metadata(name, file)
    if not metadata.keys() & METADATA_KEYS:
        raise ForeignOnnx(f"{name} has no Tracemark debug records")
    try:
        if absent := [key for key in METADATA_KEYS if key not in metadata]:
            raise ValueError(f"it lacks {absent[0]}")
        signature = _decode_signature(name, metadata[_SIGNATURE])
        table = base64.b64decode(metadata[_DEBUG_TABLE], validate=True)
    except ValueError as error:
        raise ArtifactError(f"{name} is damaged: its Tracemark metadata cannot be read: {error}") from error
    part = StoredPart(signature, cache(partial(_checked_graph, name, file, status, signature, verify)))
    return Artifact(name, "onnx", (Route.whole(without_states(signature)),), {signature.name: part}, (), table)


def stored_graph(path: PathLike) -> StoredGraph:
    """Read the graph of any ONNX file, turning the weights inside it into references to the file itself."""
    return _stored_graph(path_text(path), map_file(path))[0]


def without_states(signature: Signature) -> Signature:
    """Make a plain output of each update that cannot be written over its input, as an ONNX file keeps no state."""
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    outputs = (
        one if shapes.get(one.updates or "") == one.shape else replace(one, updates=None) for one in signature.outputs
    )
    return replace(signature, outputs=tuple(outputs))


def without_own_name(graph: StoredGraph) -> bytes:
    """Return a graph's bytes without the location that `open_onnx` makes from the file's path, for its own weights."""
    return graph.model.replace(_own_location(graph.source).encode(), b"")


def _own_location(name: str) -> str:
    # The parts of a bundle share locations, so no two may give themselves the same one.
    return f"<inline {zlib.crc32(os.fsencode(name)):08x}>"


def _model_metadata(name: str, file: memoryview) -> dict[str, memoryview]:
    try:
        found = list(fields(file, most=MOST_MODEL_FIELDS))
        if not any(field.number == schema.MODEL_GRAPH for field in found):
            raise ValueError("it is cut short before its graph")
        return dict(string_pair(file, field) for field in found if field.number == schema.MODEL_METADATA)
    except ValueError as error:
        cause = f": {error}" if file[0] == _FIRST_TAG else ""
        note = kind_note(file, FileKind.ONNX) or cause
        raise ArtifactError(f"{name} is neither a Tracemark asset nor a whole ONNX model{note}") from error


def _decode_signature(name: str, text: memoryview) -> Signature:
    stored = parse_json(text)
    check_version(name, stored.pop(VERSION_KEY, 1) if isinstance(stored, dict) else 1, _VERSION)
    signature = from_json(Signature, stored)
    if fault := next(chain(signature_faults(signature), dtype_faults([signature])), None):
        raise ValueError(fault)
    return signature


def _checked_graph(
    name: str, file: memoryview, status: os.stat_result, signature: Signature, verify: bool
) -> StoredGraph:
    with unchanged(mapped_files([file])):
        graph, reader = _stored_graph(name, file)
    if any(data is not file for data in graph.data.values()):
        require_same(name, status)  # A save replaces the model before its data.
    for location, digests in reader.digests.items() if verify else ():
        check_digests(graph.data.get(location, file), digests, location not in reader.unchecked)
    try:
        check_inputs_and_outputs(graph.model, signature)
    except ValueError as error:
        raise ArtifactError(f"{name} is damaged, or was changed after it was saved: {error}") from error
    return graph


def _stored_graph(name: str, file: memoryview) -> tuple[StoredGraph, "_WeightReader"]:
    """Return the graph, and the reader that has collected its weights' checksums."""
    reader = _WeightReader(name, file, _own_location(name))
    try:
        model, external = reader.model(), external_tensors(reader.file)
    except ValueError as error:
        raise ArtifactError(f"{name} is not a whole ONNX model: {error}") from error
    data = {reader.own_location: reader.file} if reader.inner_offsets else {}
    for location, end in data_extents(external).items():
        data[location] = map_file(_beside(name, location))
        if end > len(data[location]):
            raise ArtifactError(f"{_beside(name, location)}, which holds the weights of {name}, is cut short")
    offsets = (*reader.inner_offsets, *(one.offset for one in external))
    return StoredGraph(model, data, all(one % KERNEL_ALIGNMENT == 0 for one in offsets), source=name), reader


def _beside(model: str, location: str) -> Path:
    """Return the path of a data file. It may be a link, as in a Hugging Face cache, but not spell a way out."""
    relative = PurePosixPath(location.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in location or "\0" in location:
        raise ArtifactError(f"{model} keeps weights in {location!r}, which is outside its folder")
    # As for ONNX Runtime, the name is those very bytes, whatever the locale.
    return Path(model).parent / os.fsdecode(str(relative).encode())


class _WeightReader:
    """Copies a model with references in place of its large weights, and collects the weights' checksums."""

    def __init__(self, name: str, file: memoryview, own_location: str) -> None:
        self._name = name
        self.file = file
        self.own_location = own_location
        self.inner_offsets: list[int] = []
        """Where the large weights lie in the model's own file."""
        self.digests: dict[str, list[Digest]] = {}
        self.unchecked: set[str] = set()
        """The locations that also hold a weight without a checksum."""

    def model(self) -> bytes:
        return self._rewritten(None, schema.MODEL_GRAPH, self._graph)

    def _graph(self, graph: Field) -> bytes:
        return self._rewritten(graph, schema.GRAPH_INITIALIZER, self._tensor)

    def _rewritten(self, message: Field | None, number: int, rewrite: Callable[[Field], bytes]) -> bytes:
        return b"".join(
            whole_field(number, rewrite(one)) if one.number == number else self.file[one.start : one.end]
            for one in fields(self.file, message)
        )

    def _tensor(self, field: Field) -> bytes:
        tensor = Message(self.file, field)
        raw = next(reversed(tensor.fields[schema.TENSOR_RAW_DATA]), None)
        self._note_checksum(tensor, raw)
        if raw is None or raw.end - raw.content <= _LARGEST_KEPT_INLINE:
            return bytes(self.file[field.content : field.end])
        self.inner_offsets.append(raw.content)
        header = tensor.encoded(*(number for number in tensor.fields if number != schema.TENSOR_RAW_DATA))
        reference = {"location": self.own_location, "offset": raw.content, "length": raw.end - raw.content}
        entries = (pair_field(schema.TENSOR_EXTERNAL_DATA, key, str(value)) for key, value in reference.items())
        return header + b"".join(entries) + _LOCATED_EXTERNALLY

    def _note_checksum(self, tensor: Message, raw: Field | None) -> None:
        crc32, _, length = tensor.pairs(schema.TENSOR_METADATA).get(_CHECKSUM, "").partition(" ")
        where = tensor.pairs(schema.TENSOR_EXTERNAL_DATA)
        if raw:
            location, start, size = self.own_location, raw.content, raw.end - raw.content
        else:
            location, start, size = where.get("location", ""), int(where.get("offset", 0)), int(where.get("length", -1))
        if not length or size != int(length):
            self.unchecked.add(location)
        else:
            fault = (
                f"{self._name} is damaged: the weight {tensor.text(schema.TENSOR_NAME)!r} does not match its "
                f"checksum. If you changed it on purpose, remove {_CHECKSUM} from its metadata_props"
            )
            self.digests.setdefault(location, []).append(Digest(start, start + size, int(crc32, 16), fault))
