"""Gets the signatures and debug records out of any artifact."""

import os
from dataclasses import dataclass

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats import asset
from tracemark.formats.debug_table import decode_debug_table
from tracemark.formats.files import PathLike, map_file
from tracemark.formats.onnx_metadata import read_metadata
from tracemark.formats.records import DebugInfoRecord
from tracemark.formats.signature import Signature


@dataclass(frozen=True, slots=True)
class Artifact:
    format: str
    signatures: tuple[Signature, ...]
    records: list[DebugInfoRecord]


def parse_debug_infos(data: bytes) -> list[DebugInfoRecord]:
    """Decode `Model.debug_infos`: one record for each entry point."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"expected bytes, not {type(data).__name__}; read_debug_infos takes a path")
    return decode_debug_table(bytes(data))


def read_debug_infos(path: PathLike) -> list[DebugInfoRecord]:
    """The records of an asset or an ONNX file, without reading its weights."""
    return read_artifact(path).records


def read_artifact(path: PathLike) -> Artifact:
    if map_file(path)[: len(asset.MAGIC)] == asset.MAGIC:
        opened = asset.open_asset(path)
        format, signatures, table = "asset", tuple(one for one, _ in opened.index.entry_points), opened.debug_table()
    else:
        signature, table = read_metadata(path)
        format, signatures = "onnx", (signature,)
    try:
        return Artifact(format, signatures, decode_debug_table(table))
    except ArtifactError as error:
        raise ArtifactError(f"{os.fspath(path)}: {error}") from error
