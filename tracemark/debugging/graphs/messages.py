"""ONNX's protobuf messages, read where they lie. The field numbers are those of onnx.proto."""

from collections import defaultdict

from tracemark.formats.onnx.protobuf import Field, fields, string_pair

MODEL_GRAPH = 7
GRAPH_NODE, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT, GRAPH_VALUE_INFO = 1, 5, 11, 12, 13
NODE_INPUT, NODE_OUTPUT, NODE_NAME, NODE_KIND, NODE_ATTRIBUTE, NODE_DOC, NODE_METADATA = 1, 2, 3, 4, 5, 6, 9
ATTRIBUTE_GRAPH = 6
TENSOR_DIMS, TENSOR_TYPE, TENSOR_NAME, TENSOR_EXTERNAL_DATA = 1, 2, 8, 13
TENSOR_VALUES = (4, 5, 6, 7, 9, 10, 11)
VALUE_NAME, VALUE_TYPE = 1, 2
TYPE_TENSOR = 1
TYPE_ELEMENT, TYPE_SHAPE = 1, 2
SHAPE_DIM = 1
DIM_VALUE, DIM_NAME = 1, 2


class Message:
    """The message in some fields of a buffer, where None is the whole buffer. Raises ValueError if it is malformed."""

    def __init__(self, buffer: memoryview, *within: Field | None) -> None:
        self._buffer = buffer
        self.fields: dict[int, list[Field]] = defaultdict(list)
        for holder in within:
            for field in fields(buffer, holder):
                self.fields[field.number].append(field)

    @staticmethod
    def graph_of(model: bytes | memoryview) -> "Message":
        return Message(memoryview(model), None).child(MODEL_GRAPH)

    def child(self, number: int) -> "Message":
        """Its occurrences merge, as protobuf has it."""
        return Message(self._buffer, *self.fields[number])

    def children(self, number: int) -> list["Message"]:
        return [Message(self._buffer, field) for field in self.fields[number]]

    def texts(self, number: int) -> list[str]:
        return [str(self._buffer[field.content : field.end], errors="replace") for field in self.fields[number]]

    def text(self, number: int) -> str:
        return self.texts(number)[-1] if self.fields[number] else ""

    def integer(self, number: int) -> int:
        varint = (byte for field in self.fields[number][-1:] for byte in self._buffer[field.content : field.end][:10])
        return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(varint))

    def pairs(self, number: int) -> dict[str, str]:
        found = (string_pair(self._buffer, entry) for entry in self.fields[number])
        return {key: str(value, errors="replace") for key, value in found}

    def size(self, *numbers: int) -> int:
        """Of the fields' contents, in bytes."""
        return sum(field.end - field.content for number in numbers for field in self.fields[number])

    def contents(self, *numbers: int) -> bytes:
        return b"".join(self._buffer[field.content : field.end] for number in numbers for field in self.fields[number])

    def encoded(self, *numbers: int) -> bytes:
        return b"".join(self._buffer[field.start : field.end] for number in numbers for field in self.fields[number])
