"""The safetensors format. Its library can neither read inside an archive nor write one tensor at a time."""

import json
import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tracemark.checkpoints.blocks import Block, dense_strides
from tracemark.checkpoints.entries import Entry
from tracemark.checkpoints.parsing import counts, parsing
from tracemark.checkpoints.spans import Span
from tracemark.checkpoints.tensors import LazyTensor
from tracemark.errors import ArtifactError, UsageError
from tracemark.ir.constants import bytes_of
from tracemark.support.files import PathLike, replacing
from tracemark.support.limits import LARGEST_TEXT
from tracemark.support.threads import background_writer

_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"
_RANK_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors$")
_LENGTH_BYTES = 8


def is_safetensors(span: Span) -> bool:
    start = span.read(0, _LENGTH_BYTES + 1)
    return start[_LENGTH_BYTES:] == b"{" and int.from_bytes(start[:_LENGTH_BYTES], "little") <= LARGEST_TEXT


def read_safetensors(span: Span, may_be_pieces: bool = False) -> list[Entry]:
    """List a file's tensors. Pieces of larger tensors are refused, unless the caller can place them and says so."""
    length = int.from_bytes(span.read(0, _LENGTH_BYTES), "little")
    header = span.part(_LENGTH_BYTES, length, "its header").json()
    entries, end = [], 0
    with parsing(span.name, "safetensors"):
        if (metadata := header.pop(_METADATA, None)) and not may_be_pieces:
            _check_whole(metadata, span.name)
        for (first, stop), key in sorted((counts(one["data_offsets"]), key) for key, one in header.items()):
            if first != end:
                fault = "overlaps" if first < end else "leaves a gap after"
                raise ArtifactError(f"{span.name} is damaged: the data of {key!r} {fault} what comes before it")
            data, end = span.part(_LENGTH_BYTES + length + first, stop - first, repr(key)), stop
            entries.append(Entry(key, partial(_find, key, header[key], data)))
    # With a header that claims too few bytes, every tensor would be read from the wrong place.
    if extra := span.size - (_LENGTH_BYTES + length + end):
        raise ArtifactError(f"{span.name} is damaged: it goes on for {extra:,} bytes after its last tensor")
    return sorted(entries, key=lambda entry: entry.key)


def _check_whole(metadata: Mapping[str, str], name: str) -> None:
    """Refuse one rank's file from HuggingFaceStorageWriter, which looks like any other but holds pieces of tensors."""
    places = json.loads(metadata.get("DCP_SHARDING_INFO", "{}")).values()
    if any(_RANK_FILE.search(name) or any(place["saved_offsets"]) for place in places):
        raise ArtifactError(
            f"{name} holds one rank's pieces of tensors, without their whole shapes; join the ranks' files with "
            "consolidate_safetensors_files from torch.distributed.checkpoint"
        )


def _find(key: str, description: Any, data: Span) -> LazyTensor:
    with parsing(data.name, "safetensors"):
        code, shape = str(description["dtype"]), counts(description["shape"])
    if code not in _DTYPES:
        raise ArtifactError(f"{key!r} in {data.name} has the dtype {code}, which is not supported")
    if math.prod(shape) * _DTYPES[code].itemsize != data.size:
        raise ArtifactError(f"{data.name} is damaged: {key!r} has {data.size:,} bytes for the shape {list(shape)}")
    return LazyTensor.whole(Block(data, _DTYPES[code], shape, dense_strides(shape)))


def write_safetensors(tensors: Mapping[str, LazyTensor], path: PathLike) -> None:
    header: dict[str, object] = {_METADATA: {"format": "pt"}}
    # The widest elements come first, which keeps every tensor aligned.
    keys, end = sorted(tensors, key=lambda key: (-tensors[key].dtype.itemsize, key)), 0
    for key in keys:
        dtype, shape = tensors[key].dtype, tensors[key].shape
        if dtype not in _CODES or key == _METADATA:
            raise UsageError(f"safetensors cannot hold {key!r}, of {dtype}")
        first, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (first, end)}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with replacing(path) as file, background_writer(file, end) as writer:
        writer.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
        for key in keys:
            writer.write(bytes_of(tensors[key].read(key)).numpy().data)
