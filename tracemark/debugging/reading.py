"""Opens the artifact that a debugging call is given, reads its records, and checks the call's other paths."""

import os
from collections.abc import Iterable
from pathlib import Path

from tracemark.debugging.foreign_onnx import open_foreign_onnx
from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.errors import ArtifactError, UsageError, warn
from tracemark.formats.artifact import Artifact
from tracemark.formats.bundle.manifest import manifest_folder
from tracemark.formats.debug_table import decode_debug_table
from tracemark.formats.onnx.file import ForeignOnnx
from tracemark.formats.opening import open_artifact
from tracemark.support.files import PathLike, path_text
from tracemark.support.input_files import overwriting_error

_MISTAKEN = {
    ".pt2": "`tracemark convert` makes one from an exported program",
    ".npz": "arrays are given as --inputs",
    ".symbols": "a symbol file is given as --symbols, beside its artifact",
}
"""By suffix, what to do with a file that was given in an artifact's place."""


def parse_debug_infos(data: bytes) -> list[DebugInfoRecord]:
    """Decode the bytes of `Model.debug_infos` into a record for each graph. A stripped model has none."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise UsageError(f"expected bytes, not {type(data).__name__}; read_debug_infos takes a path")
    return list(decode_debug_table(bytes(data)).records)


def read_debug_infos(artifact: PathLike, *, symbols: PathLike | None = None) -> list[DebugInfoRecord]:
    """Return a record for each graph of an artifact, reading no weights. A stripped one needs its `symbols` file."""
    return list(read_artifact(artifact, symbols, verify=False).records().values())


def read_artifact(path: PathLike, symbols: PathLike | None = None, *, verify: bool | None = None) -> Artifact:
    """Open an artifact or a file from `torch.onnx.export`. Verifying reads every weight, so a caller may skip it."""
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


def with_graphs(artifact: Artifact, entrypoint: str | None) -> Artifact:
    """Return what to run op by op: the artifact, or with a warning the ONNX that it holds beside its engines."""
    if artifact.onnx_fallback:
        warn(f"{artifact.path} is examined through its ONNX fallback, so the result says nothing of its engines")
        return artifact.onnx_fallback()
    if engines := [step.part for step in artifact.route(entrypoint).steps if artifact.parts[step.part].engine]:
        raise ArtifactError(
            f"{artifact.path} holds {engines[0]} as a TensorRT engine, which keeps no graph to read. Examine the graph "
            "that engines are built from (convert --target tensorrt), or an asset with --engines --onnx-fallback"
        )
    return artifact


def path_list(given: PathLike | Iterable[PathLike] | None, argument: str) -> list[str]:
    """Return the paths as a list of strings. A lone path is a list of one, and not of its letters."""
    if isinstance(given, str | os.PathLike):
        return [path_text(given)]
    if given is not None and not isinstance(given, Iterable):
        raise UsageError(f"{argument} takes a path or a list of paths, not {type(given).__name__}")
    return list(map(path_text, given or ()))


def refuse_overwriting(output: PathLike, *read: object) -> None:
    """Raise if `output` is one of the paths in `read`, lies inside one, or is the external data of one."""
    target = Path(path_text(output)).resolve()
    for path in (os.fspath(one) for one in read if isinstance(one, str | os.PathLike)):
        if target.is_relative_to(Path(path).resolve()) or target == Path(f"{path}.data").resolve():
            raise overwriting_error(output, path)
