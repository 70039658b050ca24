"""Reads and writes just enough of the protobuf wire format to walk an ONNX file without copying its weights.

The protobuf library would copy every weight, and cannot limit the number of fields that it allocates memory for.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tracemark.formats.onnx import schema
from tracemark.support.limits import MOST_FIELDS, check_count

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Field(NamedTuple):
    """Where a field lies in a buffer. Its tag is at `start`, and its value runs from `content` to `end`."""

    number: int
    start: int
    content: int
    end: int


class Message:
    """A message that is read where it lies: in some fields of a buffer, or in the whole buffer for None."""

    def __init__(self, buffer: memoryview, *within: Field | None) -> None:
        self._buffer = buffer
        self.fields: dict[int, list[Field]] = defaultdict(list)
        for holder in within:
            for field in fields(buffer, holder):
                self.fields[field.number].append(field)

    @staticmethod
    def graph_of(model: bytes | memoryview) -> "Message":
        return Message(memoryview(model), None).child(schema.MODEL_GRAPH)

    def child(self, number: int) -> "Message":
        """Return the message in a field. Several occurrences merge, as protobuf specifies."""
        return Message(self._buffer, *self.fields[number])

    def children(self, number: int) -> list["Message"]:
        return [Message(self._buffer, field) for field in self.fields[number]]

    def strings(self, number: int) -> list[bytes]:
        return [bytes(self._buffer[field.content : field.end]) for field in self.fields[number]]

    def texts(self, number: int) -> list[str]:
        return [str(self._buffer[field.content : field.end], errors="replace") for field in self.fields[number]]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if self.fields[number] else ""

    def integer(self, number: int) -> int:
        varint = (byte for field in self.fields[number][-1:] for byte in self._buffer[field.content : field.end][:10])
        return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(varint))

    def integers(self, number: int) -> list[int]:
        """Return the values of a repeated field, whether or not they are packed."""
        varints, values, position = memoryview(self.contents(number)), [], 0
        while position < len(varints):
            value, position = _read_varint(varints, position)
            values.append(value)
        return values

    def pairs(self, number: int) -> dict[str, str]:
        found = (string_pair(self._buffer, entry) for entry in self.fields[number])
        return {key: str(value, errors="replace") for key, value in found}

    def size(self, *numbers: int) -> int:
        """Return the number of bytes in the fields' values."""
        return sum(field.end - field.content for number in numbers for field in self.fields[number])

    def contents(self, *numbers: int) -> bytes:
        return b"".join(self._buffer[field.content : field.end] for number in numbers for field in self.fields[number])

    def encoded(self, *numbers: int) -> bytes:
        return b"".join(self._buffer[field.start : field.end] for number in numbers for field in self.fields[number])

    def all_but(self, *numbers: int) -> bytes:
        return self.encoded(*(number for number in self.fields if number not in numbers))


def fields(buffer: memoryview, within: Field | None = None, most: int = MOST_FIELDS) -> Iterator[Field]:
    """Yield the fields of the whole buffer, or of the message in one field. Raise ValueError if they are malformed."""
    position, limit = (within.content, within.end) if within else (0, len(buffer))
    for _ in range(most + 1):
        if position >= limit:
            return
        tag, content = _read_varint(buffer, position)
        if tag & 7 == _LENGTH_DELIMITED:
            length, content = _read_varint(buffer, content)
            end = content + length
        elif tag & 7 == _VARINT:
            end = _read_varint(buffer, content)[1]
        else:
            end = content + _FIXED_WIDTHS.get(tag & 7, 0)
        if tag < 8 or (end == content and tag & 7 != _LENGTH_DELIMITED):
            raise ValueError(f"the field at byte {position:,} is malformed")
        if end > limit:
            raise ValueError(f"the field at byte {position:,} is {'malformed' if within else 'cut short'}")
        yield Field(tag >> 3, position, content, end)
        position = end
    check_count("fields", most + 1, most)


def string_pair(buffer: memoryview, entry: Field) -> tuple[str, memoryview]:
    """Return the key and the value of one of ONNX's StringStringEntryProtos."""
    found = {field.number: buffer[field.content : field.end] for field in fields(buffer, entry)}
    return bytes(found.get(schema.PAIR_KEY, b"")).decode(), found.get(schema.PAIR_VALUE, buffer[:0])


def field_start(number: int, length: int) -> bytes:
    """Encode the tag and the length of a length-delimited field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def whole_field(number: int, content: bytes) -> bytes:
    return field_start(number, len(content)) + content


def integer_field(number: int, value: int) -> bytes:
    return _varint(number << 3 | _VARINT) + _varint(value % 2**64)


def pair_field(number: int, key: str, value: str) -> bytes:
    return whole_field(
        number, whole_field(schema.PAIR_KEY, key.encode()) + whole_field(schema.PAIR_VALUE, value.encode())
    )


def _varint(value: int) -> bytes:
    start = bytearray()
    while value >= 0x80:
        start.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*start, value])


def _read_varint(buffer: memoryview, start: int) -> tuple[int, int]:
    if start < len(buffer) and (value := buffer[start]) < 0x80:
        return value, start + 1
    value = 0
    for index, byte in enumerate(buffer[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError(f"the number at byte {start:,} is {'malformed' if start + 10 <= len(buffer) else 'cut short'}")
