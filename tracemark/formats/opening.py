"""Opens an artifact of any kind."""

from dataclasses import replace

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.asset import is_asset, open_asset
from tracemark.formats.bundle import open_bundle
from tracemark.formats.debug_table import decode_debug_table
from tracemark.formats.files import PathLike, map_file, path_text
from tracemark.formats.manifest import manifest_folder, read_manifest
from tracemark.formats.onnx_file import open_onnx
from tracemark.formats.verification import verify_asset, verify_folder


def open_artifact(
    path: PathLike, symbols: PathLike | None = None, *, verify: bool | None = None, digest: str | None = None
) -> Artifact:
    """`symbols` is the symbol file of a stripped artifact, whose records then stand in for the missing ones.

    Verifying reads every byte. By default it is done for a folder, and for a file only when a `digest` is expected.
    """
    if verify is None:
        verify = digest is not None or manifest_folder(path) is not None
    elif not verify and digest is not None:
        raise UsageError("a digest cannot be checked with verify=False")
    if folder := manifest_folder(path):
        artifact = open_bundle(folder, verify_folder(folder, digest)[0] if verify else read_manifest(folder))
    elif verify:
        artifact = verify_asset(path, digest).as_artifact()
    else:
        artifact = open_asset(path).as_artifact() if is_asset(path) else open_onnx(path)
    return artifact if symbols is None else _with_symbols(artifact, symbols)


def _with_symbols(artifact: Artifact, symbols: PathLike) -> Artifact:
    name, stored = path_text(symbols), bytes(map_file(symbols))
    try:
        theirs = decode_debug_table(stored).build_id
    except ArtifactError as error:
        raise ArtifactError(f"{name} cannot be read as a symbol file: {error}") from error
    if not (ours := artifact.table.build_id):
        raise ArtifactError(f"{name} does not belong to {artifact.path}, which was not made by stripping")
    if theirs != ours:
        raise ArtifactError(
            f"{name} is from another build: its id is {theirs or 'missing'}, {artifact.path} has {ours}"
        )
    return replace(artifact, debug_table=stored)
