"""Opens an artifact of any kind."""

import hashlib
from dataclasses import replace

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.asset.container import HEADER_BYTES, is_asset, open_asset
from tracemark.formats.bundle.engine_files import is_engine, open_engine
from tracemark.formats.bundle.manifest import manifest_bytes, manifest_folder, read_manifest
from tracemark.formats.bundle.reader import open_bundle
from tracemark.formats.debug_table import check_build, read_symbols
from tracemark.formats.onnx.file import open_onnx, without_own_name
from tracemark.formats.verification import verify_asset, verify_folder
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.mapped_files import loading


def open_artifact(
    path: PathLike, symbols: PathLike | None = None, *, verify: bool | None = None, digest: str | None = None
) -> Artifact:
    """Open an asset, a folder with a manifest, an engine or an ONNX file.

    `symbols` is the symbol file that holds the debug records of a stripped artifact or of an engine. Unless `verify` is
    False, all that has a checksum is checked. True also refuses a file in which not all has one.
    """
    if verify is False and digest is not None:
        raise UsageError("a digest cannot be checked with verify=False")
    with loading():
        return _open(path, symbols, verify, digest)


def content_digest(path: PathLike, artifact: Artifact) -> str:
    """Return a SHA-256 that copies of an artifact share. Call it in the `loading` block that opened the artifact.

    It reads no weights, since a manifest, an asset's header and an ONNX graph each stand for their checksums.
    """
    if folder := manifest_folder(path):
        content: bytes | memoryview = manifest_bytes(folder)
    elif artifact.format == "onnx":
        content = b"".join(without_own_name(part.graph()) for part in artifact.parts.values())
    else:
        content = map_file(path)[: HEADER_BYTES if artifact.format == "asset" else None]
    return hashlib.sha256(content).hexdigest()


def _open(path: PathLike, symbols: PathLike | None, verify: bool | None, digest: str | None) -> Artifact:
    if folder := manifest_folder(path):
        in_use = not verify and digest is None
        manifest = read_manifest(folder) if verify is False else verify_folder(folder, digest, in_use=in_use)[0]
        artifact = open_bundle(folder, manifest)
    elif verify or digest is not None:
        artifact = verify_asset(path, digest).as_artifact()
    elif is_asset(path):
        asset = open_asset(path)
        if verify is None:
            asset.check_every_byte(quickly=True)
        artifact = asset.as_artifact()
    elif is_engine(path):
        return open_engine(path, symbols)
    else:
        artifact = open_onnx(path, verify is None)
    return artifact if symbols is None else _with_symbols(artifact, symbols)


def _with_symbols(artifact: Artifact, symbols: PathLike) -> Artifact:
    table = read_symbols(symbols)
    if not artifact.table.build_id:
        raise ArtifactError(f"{path_text(symbols)} does not belong to {artifact.path}, which was not made by stripping")
    check_build(symbols, table, artifact.path, artifact.table.build_id)
    if {record.identifier for record in table.records} != artifact.parts.keys():
        raise ArtifactError(f"{path_text(symbols)} is damaged: its records are not those of {artifact.path}")
    return replace(artifact, stored_table=table)
