"""Reads an ONNX file without importing onnx and without copying its weights."""

import base64
import json
import os
import zlib
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path, PurePosixPath

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, StoredGraph, StoredPart
from tracemark.formats.onnx.graph import TENSOR_EXTERNAL_DATA
from tracemark.formats.onnx.protobuf import Field, fields, string_pair, whole_field
from tracemark.formats.onnx.weights import MODEL_GRAPH, check_ends, data_extents, external_tensors
from tracemark.signatures.signature import Route, Signature
from tracemark.signatures.validation import dtype_faults, signature_faults
from tracemark.support.file_kinds import ONNX_MODEL, kind_note
from tracemark.support.files import PathLike, map_file, path_text, reading
from tracemark.support.json_files import VERSION_KEY, check_version, from_json, parse_json
from tracemark.support.limits import MOST_MODEL_FIELDS
from tracemark.support.mapped_files import Digest, check_digests, mapped_files, require_same, unchanged

_DEBUG_TABLE = "tracemark.debug_table"
_SIGNATURE = "tracemark.signature"
_CHECKSUM = "tracemark.crc32"
"""In a weight's `metadata_props`: its CRC-32 and its length. It does not count once a tool has resized the weight."""
METADATA_KEYS = (_SIGNATURE, _DEBUG_TABLE)
_VERSION = 1
"""Of the signature, and of what the graph and its other metadata mean. The debug table has its own."""

# Field numbers from onnx.proto.
_MODEL_METADATA = 14
_GRAPH_INITIALIZER = 5
_TENSOR_NAME, _TENSOR_RAW_DATA, _TENSOR_DATA_LOCATION, _TENSOR_METADATA = 8, 9, 14, 16
_FIRST_TAG = 0x08
"""That of `ir_version`, which every writer puts first."""
_LOCATED_EXTERNALLY = bytes([_TENSOR_DATA_LOCATION << 3, 1])

_LARGEST_KEPT_INLINE = 8192
_KERNEL_ALIGNMENT = 16


class ForeignOnnx(ArtifactError):
    """The file is ONNX, but Tracemark did not write it."""


def encode_metadata(signature: Signature, debug_table: bytes) -> dict[str, str]:
    """For the model's `metadata_props`."""
    return {
        _SIGNATURE: json.dumps({VERSION_KEY: _VERSION, **asdict(signature)}, separators=(",", ":")),
        _DEBUG_TABLE: base64.b64encode(debug_table).decode(),
    }


def checksum_field(crc32: int, length: int) -> bytes:
    """A field to add to a weight's encoded tensor. Its size does not depend on the checksum."""
    entry = whole_field(1, _CHECKSUM.encode()) + whole_field(2, f"{crc32:08x} {length}".encode())
    return whole_field(_TENSOR_METADATA, entry)


def open_onnx(path: PathLike, verify: bool = True) -> Artifact:
    """With `verify`, reading the graph checks the weights that have checksums."""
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
    part = StoredPart(signature, cache(partial(_fitting_graph, name, file, status, signature, verify)))
    return Artifact(name, "onnx", (Route.whole(_without_states(signature)),), {signature.name: part}, (), table)


def _without_states(signature: Signature) -> Signature:
    """The file keeps no state, so an update that cannot be written over its input is returned like any output."""
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    outputs = (
        one if shapes.get(one.updates or "") == one.shape else replace(one, updates=None) for one in signature.outputs
    )
    return replace(signature, outputs=tuple(outputs))


def _model_metadata(name: str, file: memoryview) -> dict[str, memoryview]:
    try:
        found = list(fields(file, most=MOST_MODEL_FIELDS))
        if not any(field.number == MODEL_GRAPH for field in found):
            raise ValueError("it is cut short before its graph")
        return dict(string_pair(file, field) for field in found if field.number == _MODEL_METADATA)
    except ValueError as error:
        cause = f": {error}" if file[0] == _FIRST_TAG else ""
        note = kind_note(file, ONNX_MODEL) or cause
        raise ArtifactError(f"{name} is neither a Tracemark asset nor a whole ONNX model{note}") from error


def _decode_signature(name: str, text: memoryview) -> Signature:
    stored = parse_json(text)
    check_version(name, stored.pop(VERSION_KEY, 1) if isinstance(stored, dict) else 1, _VERSION)
    signature = from_json(Signature, stored)
    if fault := next(chain(signature_faults(signature), dtype_faults([signature])), None):
        raise ValueError(fault)
    return signature


def _fitting_graph(
    name: str, file: memoryview, status: os.stat_result, signature: Signature, verify: bool
) -> StoredGraph:
    with unchanged(mapped_files([file])):
        graph, reader = _stored_graph(name, file)
    if any(data is not file for data in graph.data.values()):
        require_same(name, status)  # A save replaces the model before its data.
    for location, digests in reader.digests.items() if verify else ():
        check_digests(graph.data.get(location, file), digests, location not in reader.unchecked)
    try:
        check_ends(graph, signature)
    except ValueError as error:
        raise ArtifactError(f"{name} is damaged, or was changed after it was saved: {error}") from error
    return graph


def stored_graph(path: PathLike) -> StoredGraph:
    """Any ONNX file, with the weights inside it turned into references to the file itself."""
    return _stored_graph(path_text(path), map_file(path))[0]


def _stored_graph(name: str, file: memoryview) -> tuple[StoredGraph, "_WeightReader"]:
    """Also returns the reader, which has found the weights' checksums."""
    # The parts of a bundle share locations, so no two may give themselves the same one.
    reader = _WeightReader(name, file, f"<inline {zlib.crc32(os.fsencode(name)):08x}>")
    try:
        model, external = reader.model(), external_tensors(reader.file)
    except ValueError as error:
        raise ArtifactError(f"{name} is not a whole ONNX model: {error}") from error
    data = {reader.own_location: reader.file} if reader.refers_inside else {}
    for location, end in data_extents(external).items():
        data[location] = map_file(_beside(name, location))
        if end > len(data[location]):
            raise ArtifactError(f"{_beside(name, location)}, which holds the weights of {name}, is cut short")
    aligned = not reader.refers_inside and all(one.offset % _KERNEL_ALIGNMENT == 0 for one in external)
    return StoredGraph(model, data, aligned, source=name), reader


def _beside(model: str, location: str) -> Path:
    """The location may be a link, as in a Hugging Face cache, but may not itself spell a way out of the folder."""
    relative = PurePosixPath(location.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in location or "\0" in location:
        raise ArtifactError(f"{model} keeps weights in {location!r}, which is outside its folder")
    # As for ONNX Runtime, the name is those very bytes, whatever the locale.
    return Path(model).parent / os.fsdecode(str(relative).encode())


class _WeightReader:
    def __init__(self, name: str, file: memoryview, own_location: str) -> None:
        self._name = name
        self.file = file
        self.own_location = own_location
        self.refers_inside = False
        self.digests: dict[str, list[Digest]] = {}
        self.unchecked: set[str] = set()
        """The locations that also hold a weight without a checksum."""

    def model(self) -> bytes:
        return b"".join(
            whole_field(one.number, self._graph(one)) if one.number == MODEL_GRAPH else self._copy(one)
            for one in fields(self.file)
        )

    def _graph(self, graph: Field) -> bytes:
        return b"".join(
            whole_field(one.number, self._tensor(one)) if one.number == _GRAPH_INITIALIZER else self._copy(one)
            for one in fields(self.file, graph)
        )

    def _tensor(self, tensor: Field) -> bytes:
        found = list(fields(self.file, tensor))
        raw = next((one for one in found if one.number == _TENSOR_RAW_DATA), None)
        self._note_checksum(found, raw)
        if raw is None or raw.end - raw.content <= _LARGEST_KEPT_INLINE:
            return b"".join(map(self._copy, found))
        self.refers_inside = True
        reference = {"location": self.own_location, "offset": raw.content, "length": raw.end - raw.content}
        entries = (whole_field(1, key.encode()) + whole_field(2, str(one).encode()) for key, one in reference.items())
        header = b"".join(self._copy(one) for one in found if one is not raw)
        return header + b"".join(whole_field(TENSOR_EXTERNAL_DATA, entry) for entry in entries) + _LOCATED_EXTERNALLY

    def _note_checksum(self, tensor: list[Field], raw: Field | None) -> None:
        def entries(number: int) -> dict[str, bytes]:
            pairs = (string_pair(self.file, one) for one in tensor if one.number == number)
            return {key: bytes(value) for key, value in pairs}

        crc32, _, length = entries(_TENSOR_METADATA).get(_CHECKSUM, b"").partition(b" ")
        where = entries(TENSOR_EXTERNAL_DATA)
        if raw:
            location, start, size = self.own_location, raw.content, raw.end - raw.content
        else:
            location = where.get("location", b"").decode()
            start, size = int(where.get("offset", 0)), int(where.get("length", -1))
        if not length or size != int(length):
            self.unchecked.add(location)
        else:
            names = (self.file[one.content : one.end] for one in tensor if one.number == _TENSOR_NAME)
            fault = (
                f"{self._name} is damaged: the weight {str(next(names, b''), errors='replace')!r} does not match its "
                f"checksum. If you changed it on purpose, remove {_CHECKSUM} from its metadata_props"
            )
            self.digests.setdefault(location, []).append(Digest(start, start + size, int(crc32, 16), fault))

    def _copy(self, field: Field) -> bytes:
        return bytes(self.file[field.start : field.end])
