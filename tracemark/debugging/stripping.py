"""Moves an artifact's debug records into a symbol file."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tracemark.backends.build import Build, read_build
from tracemark.backends.stripping import split_symbols, with_numbered_parts
from tracemark.backends.writers.asset import write_asset
from tracemark.backends.writers.bundle import tidy_bundle, update_bundle, write_bundle
from tracemark.backends.writers.onnx import write_onnx
from tracemark.debugging.text import Printed, as_text
from tracemark.errors import ArtifactError, TracemarkError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.bundle.manifest import HUB, TRITON, manifest_folder
from tracemark.formats.bundle.reader import BUNDLE
from tracemark.formats.debug_table import encode_debug_table
from tracemark.formats.opening import open_artifact
from tracemark.support.files import PathLike, map_file, path_text, replacing
from tracemark.support.input_files import allow_replacing


@dataclass(frozen=True, slots=True)
class StrippedArtifact(Printed):
    """The two files that `strip` wrote."""

    path: str
    """The path of the stripped artifact."""
    symbols: str
    """The path of its symbol file."""
    build_id: str
    """The id, stored in both files, by which a symbol file is known to fit an artifact."""

    def to_json(self) -> dict[str, Any]:
        """Return the result as plain data for `json.dump`."""
        return asdict(self)

    def __str__(self) -> str:
        return as_text([f"stripped {self.path}", f"wrote its symbols to {self.symbols} (build {self.build_id})"])


def strip(artifact: PathLike, output: PathLike | None = None, *, symbols: PathLike | None = None) -> StrippedArtifact:
    """Move an artifact's debug records, with every name of a file, a function or a module, into a symbol file.

    An asset, an ONNX file or a bundle is stripped in place, unless `output` is given. `symbols` is the file to write,
    by default the result's path with `.symbols` added. It is written first, and never over a different file.
    """
    if (folder := manifest_folder(artifact)) and (output is None or _is_same(folder, output)):
        tidy_bundle(folder)
    opened = open_artifact(artifact)  # It is verified, so the new digests cannot vouch for damaged weights.
    target = Path(opened.path if output is None else path_text(output))
    symbols = f"{_named(target)}.symbols" if symbols is None else path_text(symbols)
    _check_strippable(opened)
    _check_paths(opened, target, symbols)
    build = read_build(opened)
    bare, table = split_symbols(with_numbered_parts(build) if opened.format == "asset" else build)
    had_symbols = os.path.lexists(symbols)
    _write_symbols(encode_debug_table(table), symbols)
    try:
        _write(bare, opened, target)
    except TracemarkError:
        if not had_symbols:
            _withdraw_symbols(symbols, opened.path)
        raise
    return StrippedArtifact(str(target), symbols, table.build_id)


def _named(path: Path) -> Path:
    """Return the path with a last component of its own, which "." lacks."""
    return path.resolve() if path.name in ("", "..") else path


def _check_strippable(artifact: Artifact) -> None:
    if artifact.table.build_id and not artifact.table.records:
        raise ArtifactError(f"{artifact.path} is stripped already, as build {artifact.table.build_id}")
    if kind := {HUB: "a hub folder", TRITON: "a Triton repository"}.get(artifact.format):
        raise UsageError(f"{artifact.path} is {kind}, which is not stripped; convert it again with --debug none")
    if artifact.format not in ("asset", "onnx", BUNDLE):
        raise UsageError(f"{artifact.path} needs no stripping: an engine's records are in the symbol file beside it")
    artifact.records()  # refuses one that was saved without them


def _check_paths(artifact: Artifact, target: Path, symbols: str) -> None:
    source, result = Path(artifact.path).resolve(), target.resolve()
    written = {result, Path(f"{target}.data").resolve()} if _data_files(artifact) else {result}
    if any(Path(symbols).resolve().is_relative_to(path) for path in (source, *written)):
        raise UsageError(f"the symbol file {symbols} must be apart from the artifact")
    if result != source and result.is_relative_to(source):
        raise UsageError(f"{target} is inside {artifact.path}")
    if result != source and (needed := written & {source, *_data_files(artifact)}):
        raise UsageError(f"writing {target} would replace {min(needed)}, which {artifact.path} needs")


def _data_files(artifact: Artifact) -> set[Path]:
    """Return the files beside an ONNX file that hold its weights."""
    parts = artifact.parts.values() if artifact.format == "onnx" else ()
    beside = (Path(artifact.path).parent / location for part in parts for location in part.graph().data)
    return {path.resolve() for path in beside if os.path.isfile(path)}


def _write_symbols(encoded: bytes, path: str) -> None:
    if os.path.isfile(path) and os.path.getsize(path) and map_file(path) != encoded:
        raise UsageError(f"{path} exists and is not from this build; move it away, or name another symbol file")
    allow_replacing(path)
    with replacing(path) as file:
        file.write(encoded)


def _withdraw_symbols(symbols: str, source: str) -> None:
    """Delete the symbol file after a failed write, unless the source has already lost its records."""
    with suppress(ArtifactError, OSError):
        if open_artifact(source, verify=False).table.records:
            os.unlink(symbols)


def _is_same(one: PathLike, other: PathLike) -> bool:
    return os.path.realpath(path_text(one)) == os.path.realpath(path_text(other))


def _write(bare: Build, original: Artifact, target: Path) -> None:
    data_files, is_in_place = _data_files(original), _is_same(original.path, target)
    if is_in_place:
        allow_replacing(target, *data_files)
    if original.format == "asset":
        write_asset(bare, target)
    elif original.format == BUNDLE and is_in_place:
        update_bundle(bare, target)
    elif original.format == BUNDLE:
        write_bundle(bare, target, original.user_files, None)
    else:
        (name,) = bare.parts
        write_onnx(bare, name, target, external_data=bool(data_files) or None)
