"""What Tracemark keeps in an ONNX file's `metadata_props`, read without parsing the graph or importing onnx."""

import base64
import json
import os
from collections.abc import Iterator
from dataclasses import asdict

from tracemark.errors import ArtifactError
from tracemark.formats.files import PathLike, map_file
from tracemark.formats.signature import Condition, Signature, SizeRange, TensorSpec

_DEBUG_TABLE = "tracemark.debug_table"
_SIGNATURE = "tracemark.signature"

_GRAPH_FIELD = 7
_METADATA_FIELD = 14


def encode_metadata(signature: Signature, debug_table: bytes) -> dict[str, str]:
    return {
        _SIGNATURE: json.dumps(asdict(signature), separators=(",", ":")),
        _DEBUG_TABLE: base64.b64encode(debug_table).decode(),
    }


def read_metadata(path: PathLike) -> tuple[Signature, bytes]:
    """The signature and the debug table of an ONNX file that Tracemark wrote."""
    name = os.fspath(path)
    try:
        fields = list(_length_delimited_fields(map_file(path)))
        if not any(number == _GRAPH_FIELD for number, _ in fields):
            raise ValueError("it has no graph")
        pairs = [dict(_length_delimited_fields(entry)) for number, entry in fields if number == _METADATA_FIELD]
    except ValueError as error:
        raise ArtifactError(f"{name} is neither a Tracemark asset nor a whole ONNX model") from error
    metadata = {bytes(pair.get(1, b"")): bytes(pair.get(2, b"")) for pair in pairs}
    if _DEBUG_TABLE.encode() not in metadata:
        raise ArtifactError(f"{name} has no Tracemark debug records")
    try:
        return _decode_signature(metadata[_SIGNATURE.encode()]), base64.b64decode(metadata[_DEBUG_TABLE.encode()])
    except (ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"{name} is damaged: its Tracemark metadata cannot be read") from error


def _decode_signature(text: bytes) -> Signature:
    stored = json.loads(text)
    inputs, outputs = (
        tuple(TensorSpec(**spec | {"shape": tuple(spec["shape"])}) for spec in stored[side])
        for side in ("inputs", "outputs")
    )
    sizes = tuple(SizeRange(**size) for size in stored["sizes"])
    return Signature(stored["name"], inputs, outputs, sizes, tuple(Condition(**one) for one in stored["conditions"]))


def _length_delimited_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Walk a protobuf message that, like ModelProto, has only varint and length-delimited fields."""
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        value, position = _read_varint(message, position)
        if tag & 7 == 2 and position + value <= len(message):
            yield tag >> 3, message[position : position + value]
            position += value
        elif tag & 7 != 0:
            raise ValueError("malformed field")


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("malformed varint")
