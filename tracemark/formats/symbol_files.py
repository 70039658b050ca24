"""A symbol file: the debug table of a stripped artifact or of an engine, tied to it by a build id."""

from tracemark.errors import ArtifactError
from tracemark.formats.debug_table import DebugTable, decode_debug_table
from tracemark.support.files import PathLike, map_file, path_text

BUILD_ID_DIGITS = 32


def read_symbols(path: PathLike) -> DebugTable:
    stored = map_file(path)
    try:
        return decode_debug_table(stored)
    except ArtifactError as error:
        raise ArtifactError(f"{path_text(path)} cannot be read as a symbol file: {error}") from error


def check_build(symbols: PathLike, table: DebugTable, artifact: str, build_id: str) -> None:
    if table.build_id != build_id:
        theirs = table.build_id or "missing"
        raise ArtifactError(
            f"{path_text(symbols)} is from another build: its id is {theirs}, {artifact} has {build_id}"
        )
