"""Opens an artifact of any kind."""

from dataclasses import replace

from tracemark.errors import ArtifactError
from tracemark.formats import asset
from tracemark.formats.artifact import Artifact
from tracemark.formats.debug_table import decode_debug_table
from tracemark.formats.files import PathLike, map_file, path_text
from tracemark.formats.onnx_file import open_onnx


def open_artifact(path: PathLike, symbols: PathLike | None = None) -> Artifact:
    """`symbols` is the symbol file of a stripped artifact, whose records then stand in for the missing ones."""
    is_asset = map_file(path)[: len(asset.MAGIC)] == asset.MAGIC
    artifact = asset.open_asset(path).as_artifact() if is_asset else open_onnx(path)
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
