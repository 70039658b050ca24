"""Writes an ONNX file, reading each weight only when its turn comes."""

import zlib
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import BinaryIO

import onnx

from tracemark.backends.build import Build, Part, Weight
from tracemark.errors import UsageError
from tracemark.formats.asset.container import align
from tracemark.formats.debug_table import encode_debug_table
from tracemark.formats.onnx.file import KERNEL_ALIGNMENT, checksum_field, encode_metadata
from tracemark.formats.onnx.protobuf import field_start, whole_field
from tracemark.formats.onnx.replacing import DATA_SUFFIX, commit_alone, commit_pair, data_location
from tracemark.support.files import PathLike, path_text, replaceable, writing
from tracemark.support.staging import Approval, staging_for
from tracemark.support.threads import BackgroundWriter, background_writer

LARGEST_INLINE_MODEL = 2**31 - 2**24
"""The most bytes that one file holds. Protobuf stops at 2 GiB, and the margin covers the weights' headers."""

_EXTERNAL_ALIGNMENT = 4096


def write_onnx(
    build: Build, name: str, path: PathLike, external_data: bool | None, approve: Approval | None = None
) -> None:
    """Write the part called `name`. With `external_data=None`, the weights get their own file only if they must."""
    part = with_records(build, name)
    nbytes = sum(one.nbytes for one in part.weights.values())
    too_large = not fits_one_file(part)
    if too_large and external_data is False:
        raise UsageError("the model is too large for one ONNX file (2 GiB), so it needs external data")
    if (too_large or external_data) and part.weights:
        _write_pair(part, nbytes, path, approve)
        return
    with writing(path), staging_for(replaceable(path)) as staging:
        with staging.new.open("xb") as file, background_writer(file, nbytes) as writer:
            _write_inline(part.proto, part.weights, writer)
        if approve:
            approve(staging.new)
        commit_alone(staging)


def fits_one_file(part: Part) -> bool:
    return part.proto.ByteSize() + sum(one.nbytes for one in part.weights.values()) <= LARGEST_INLINE_MODEL


def with_records(build: Build, name: str) -> Part:
    """Return a copy of the part that carries its own signature and debug table as metadata."""
    part, proto = build.parts[name], onnx.ModelProto()
    proto.CopyFrom(part.proto)
    for key, value in encode_metadata(part.signature, encode_debug_table(build.table_of(name))).items():
        proto.metadata_props.add(key=key, value=value)
    return Part(part.signature, proto, part.weights)


class DataFile:
    """A file of external data, which several models may share. Each weight is written to it once."""

    def __init__(self, file: BinaryIO | BackgroundWriter, location: str) -> None:
        self._file = file
        self._location = location
        self._offsets: dict[Weight, int] = {}

    def place(self, name: str, weight: Weight) -> tuple[str, int]:
        if weight not in self._offsets:
            self._offsets[weight] = self._file.seek(align(self._file.tell(), _EXTERNAL_ALIGNMENT))
            self._file.write(weight.read())
        return self._location, self._offsets[weight]


def _write_pair(part: Part, nbytes: int, path: PathLike, approve: Approval | None) -> None:
    """Write a model and its data file."""
    # Links are replaced and not followed: the two files must lie side by side, and runtimes refuse linked data.
    target = replaceable(path, through_link=False)
    replaceable(path_text(path) + DATA_SUFFIX, through_link=False)
    data_location(target)  # Refuses a name that cannot be used, before the long work.
    offsets, checksums = {}, {}
    with writing(path), staging_for(target) as staging:
        with (staged := staging.folder / "data").open("xb") as file, background_writer(file, nbytes) as writer:
            for weight in dict.fromkeys(part.weights.values()):
                offsets[weight] = writer.seek(align(writer.tell(), _EXTERNAL_ALIGNMENT))
                checksums[weight] = writer.write_hashed(weight.read(), zlib.crc32)

        def model_naming(location: str) -> bytes:
            proto = part.with_weights_at(lambda _, weight: (location, offsets[weight]))
            for tensor in proto.graph.initializer:
                if weight := part.weights.get(tensor.name):
                    tensor.MergeFromString(checksum_field(checksums[weight].result(), weight.nbytes))
            return proto.SerializeToString()

        if approve:
            (trial := staging.folder / "trial.onnx").write_bytes(model_naming(staged.name))
            approve(trial)
        commit_pair(staging, staged, model_naming)


def _write_inline(proto: onnx.ModelProto, weights: Mapping[str, Weight], file: BackgroundWriter) -> None:
    """Write the model with its weights, framed by hand, since putting them into the message would copy them twice."""
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    start = proto.SerializeToString()
    # The padding depends on the room that the graph's length takes, and is left as it is if that turns out wrong.
    opening = partial(field_start, onnx.ModelProto.GRAPH_FIELD_NUMBER)
    room = len(opening(len(graph) + sum(one.nbytes for one in weights.values())))
    frames, length = _frames(weights, len(start) + room + len(graph))
    file.write(start + opening(len(graph) + length) + graph)
    checksums = []
    for frame, weight in zip(frames, weights.values(), strict=True):
        file.write(frame)
        crc32 = file.write_hashed(weight.read(), zlib.crc32)
        checksums.append((file.tell(), crc32, weight.nbytes))
        file.write(checksum_field(0, weight.nbytes))
    for position, crc32, nbytes in checksums:
        file.seek(position)
        file.write(checksum_field(crc32.result(), nbytes))


def _frames(weights: Mapping[str, Weight], position: int) -> tuple[list[bytes], int]:
    """Return what goes before each weight's bytes, if the first starts at this position, and the length of them all.

    A blank description pads each weight to a place where kernels can read it.
    """
    frames, length = [], 0
    for name, weight in weights.items():
        header, rest = weight.header(name).SerializeToString(), weight.nbytes + len(checksum_field(0, weight.nbytes))
        data = field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, weight.nbytes)
        padded = (header + whole_field(onnx.TensorProto.DOC_STRING_FIELD_NUMBER, b" " * n) + data for n in count())
        framed = (field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(one) + rest) + one for one in padded)
        frames.append(next(one for one in framed if (position + length + len(one)) % KERNEL_ALIGNMENT == 0))
        length += len(frames[-1]) + rest
    return frames, length
