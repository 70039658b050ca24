"""Opens a bundle or a folder of engines: parts that a manifest wires together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tracemark.debuginfo.records import DebugInfoRecord
from tracemark.debuginfo.source_files import merged_sources
from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, State
from tracemark.formats.bundle.engine_files import open_listed_engine
from tracemark.formats.bundle.manifest import (
    ENGINE,
    ENGINES,
    HUB,
    MANIFEST_FILE,
    ONNX,
    TRITON,
    ListedPart,
    ListedState,
    Manifest,
)
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.onnx.file import open_onnx
from tracemark.signatures.signature import stored_bytes
from tracemark.signatures.validation import layout_faults
from tracemark.support.files import map_file
from tracemark.support.limits import LARGEST_TEXT, check_size

BUNDLE = "bundle"


def open_bundle(folder: Path, manifest: Manifest) -> Artifact:
    if manifest.format not in (BUNDLE, HUB, TRITON, ENGINES):
        raise ArtifactError(
            f"{folder} is not a bundle or a folder of engines: its format is {manifest.format!r}, "
            "which may need a newer Tracemark"
        )
    if not manifest.entry_points or not manifest.parts:
        raise ArtifactError(f"{folder / MANIFEST_FILE} has no entry point to run")
    alone = [_open_part(folder, part) for part in manifest.parts]
    parts = {name: part for one in alone for name, part in one.parts.items()}
    signatures = {name: part.signature for name, part in parts.items()}
    if fault := next(layout_faults(manifest.entry_points, signatures, [one.tensor for one in manifest.states]), None):
        raise ArtifactError(f"{folder / MANIFEST_FILE} is malformed: {fault}")
    plan = _read_plan(folder / manifest.precision_plan) if manifest.precision_plan else ""
    return Artifact(
        str(folder),
        manifest.format,
        manifest.entry_points,
        parts,
        tuple(State(one.tensor, partial(_initial_value, folder, one)) for one in manifest.states),
        _engines_table(alone, plan) if manifest.format == ENGINES else _bundle_table(folder, alone, plan),
        user_files={role: folder.absolute() / path for role, path in manifest.user_files.items()},
    )


def _open_part(folder: Path, listed: ListedPart) -> Artifact:
    if ENGINE in listed.files:
        return open_listed_engine(folder, listed)
    if ONNX not in listed.files:
        raise ArtifactError(f"{folder / MANIFEST_FILE} gives the part {listed.name!r} no ONNX file")
    alone = open_onnx(folder / listed.files[ONNX], verify=False)
    if listed.name not in alone.parts or alone.parts[listed.name].signature != listed.signature:
        raise ArtifactError(f"{alone.path} is not the part {listed.name!r} that the manifest describes")
    return alone


def _read_plan(path: Path) -> str:
    content = map_file(path)
    try:
        check_size("it", len(content), LARGEST_TEXT)
        return str(content, "utf-8-sig")
    except ValueError as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise ArtifactError(f"{path} is damaged: {cause}") from error


def _bundle_table(folder: Path, parts: Sequence[Artifact], plan: str) -> bytes | DebugTable:
    """Join the debug tables of a bundle's parts, which must be from one build."""
    if len(parts) == 1 and not plan:
        return parts[0].stored_table
    tables = [part.table for part in parts]
    if len({table.build_id for table in tables}) > 1:
        raise ArtifactError(f"the parts of {folder} are from different builds")
    records = tuple(record for table in tables for record in table.records)
    sources = merged_sources(table.sources for table in tables)
    return replace(tables[0], records=records, sources=sources, precision_plan=plan)


def _engines_table(parts: Sequence[Artifact], plan: str) -> DebugTable:
    """Join the engines' debug tables. Each is its own build, and one from another exporter's ONNX has no ops."""
    tables = [part.table for part in parts]
    known = {record.identifier: record for table in tables for record in table.records}
    records = tuple(known.get(name, DebugInfoRecord(name, ())) for part in parts for name in part.parts if known)
    return DebugTable(records, merged_sources(table.sources for table in tables), precision_plan=plan)


def _initial_value(folder: Path, state: ListedState) -> memoryview:
    content = map_file(path := folder / state.file, may_be_empty=True)
    if len(content) != stored_bytes(state.tensor):
        raise ArtifactError(f"{path} does not fit the state: it has {len(content):,} bytes")
    return content
