"""Gets the debug records out of any artifact."""

import os

from tracemark.debugging.foreign_onnx import open_foreign_onnx
from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.bundle.manifest import manifest_folder
from tracemark.formats.debug_table import decode_debug_table
from tracemark.formats.onnx.file import ForeignOnnx
from tracemark.formats.opening import open_artifact
from tracemark.support.files import PathLike, path_text

_MISTAKEN = {
    ".pt2": "`tracemark convert` makes one from an exported program",
    ".npz": "arrays are given as --inputs",
    ".symbols": "a symbol file is given as --symbols, beside its artifact",
}
"""By suffix, what to do with a file that was given in an artifact's place."""


def parse_debug_infos(data: bytes) -> list[DebugInfoRecord]:
    """Decode `Model.debug_infos`: one record for each entry point or part, and none if it is stripped."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"expected bytes, not {type(data).__name__}; read_debug_infos takes a path")
    return list(decode_debug_table(bytes(data)).records)


def read_debug_infos(artifact: PathLike, *, symbols: PathLike | None = None) -> list[DebugInfoRecord]:
    """The records of any artifact, without reading its weights. A stripped one needs its symbol file."""
    return list(read_artifact(artifact, symbols, verify=False).records().values())


def read_artifact(path: PathLike, symbols: PathLike | None = None, *, verify: bool | None = None) -> Artifact:
    """How every debugging job opens what it is given, which may also be a file from `torch.onnx.export`.

    A job that only reads records can skip `verify`, which reads every weight.
    """
    try:
        return open_artifact(path, symbols, verify=verify)
    except ForeignOnnx:
        if symbols is not None or manifest_folder(path):
            raise
    except ArtifactError as error:
        name = path_text(path)
        if os.path.isfile(name) and (advice := _MISTAKEN.get(os.path.splitext(name)[1])):
            raise ArtifactError(f"{error}; {advice}") from error
        raise
    return open_foreign_onnx(path)
