"""Writes an ONNX file, holding one weight in memory at a time."""

import os
from pathlib import Path
from typing import BinaryIO

import onnx

from tracemark.backends.onnx.model import EmittedModel, emit_model, external_tensor, tensor_header
from tracemark.errors import UsageError
from tracemark.formats.asset import align
from tracemark.formats.debug_table import encode_debug_table
from tracemark.formats.files import PathLike, replacing
from tracemark.formats.onnx_metadata import encode_metadata
from tracemark.ir import EntryPoint

LARGEST_INLINE_MODEL = 2**31 - 2**24
"""Protobuf stops at 2 GiB. The margin covers the weights' headers."""

_EXTERNAL_ALIGNMENT = 4096


def write_onnx(entry: EntryPoint, path: PathLike, opset: int, external_data: bool | None) -> None:
    model = emit_model(entry, opset)
    for key, value in encode_metadata(entry.signature(), encode_debug_table([model.record])).items():
        model.proto.metadata_props.add(key=key, value=value)
    too_large = model.proto.ByteSize() + sum(weight.nbytes for weight in model.weights) > LARGEST_INLINE_MODEL
    if too_large and external_data is False:
        raise UsageError("the model is too large for one ONNX file (2 GiB), so it needs external data")
    with replacing(path) as file:
        if (too_large or external_data) and model.weights:
            _write_external(model, file, Path(f"{os.fspath(path)}.data"))
        else:
            _write_inline(model, file)


def _write_external(model: EmittedModel, file: BinaryIO, data_path: Path) -> None:
    with replacing(data_path) as data:
        for weight, name in model.weights.items():
            offset = data.seek(align(data.tell(), _EXTERNAL_ALIGNMENT))
            data.write(weight.data())
            model.proto.graph.initializer.append(external_tensor(weight, name, data_path.name, offset))
        file.write(model.proto.SerializeToString())
        file.flush()


def _write_inline(model: EmittedModel, file: BinaryIO) -> None:
    """Frame the weights by hand: putting them into the message would copy all of them twice."""
    frames = []
    for weight, name in model.weights.items():
        header = tensor_header(weight, name).SerializeToString()
        header += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, weight.nbytes)
        frames.append(_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(header) + weight.nbytes) + header)
    graph = model.proto.graph.SerializeToString()
    length = len(graph) + sum(map(len, frames)) + sum(weight.nbytes for weight in model.weights)
    model.proto.ClearField("graph")
    file.write(model.proto.SerializeToString() + _field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
    for frame, weight in zip(frames, model.weights, strict=True):
        file.write(frame)
        file.write(weight.data())


def _field_start(number: int, length: int) -> bytes:
    """The tag and the varint length of a length-delimited protobuf field."""
    start = bytearray([number << 3 | 2])
    while length >= 0x80:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])
