"""Just enough of the protobuf wire format to walk a mapped file without copying its large fields."""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Field(NamedTuple):
    """Positions in the buffer. The field runs from `start`, its tag, and its content from `content`."""

    number: int
    start: int
    content: int
    end: int


def fields(buffer: memoryview, within: Field | None = None) -> Iterator[Field]:
    """The fields of the whole buffer, or of the message in one field. Raises ValueError if they are malformed."""
    position, limit = (within.content, within.end) if within else (0, len(buffer))
    while position < limit:
        tag, content = _read_varint(buffer, position)
        if tag & 7 == _LENGTH_DELIMITED:
            length, content = _read_varint(buffer, content)
            end = content + length
        elif tag & 7 == _VARINT:
            end = _read_varint(buffer, content)[1]
        else:
            end = content + _FIXED_WIDTHS.get(tag & 7, limit + 1)
        if end > limit or tag < 8:
            raise ValueError("malformed field")
        yield Field(tag >> 3, position, content, end)
        position = end


def string_pair(buffer: memoryview, entry: Field) -> tuple[str, memoryview]:
    """The key and the value of one of ONNX's StringStringEntryProtos."""
    found = {field.number: buffer[field.content : field.end] for field in fields(buffer, entry)}
    return bytes(found.get(1, b"")).decode(), found.get(2, buffer[:0])


def field_start(number: int, length: int) -> bytes:
    """The tag and the length of a length-delimited field whose number is under 16."""
    start = bytearray([number << 3 | _LENGTH_DELIMITED])
    while length >= 0x80:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])


def whole_field(number: int, content: bytes) -> bytes:
    return field_start(number, len(content)) + content


def _read_varint(buffer: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(buffer[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("malformed varint")
