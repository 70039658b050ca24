"""Opens a bundle or a folder of engines: parts that a manifest wires together."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, State
from tracemark.formats.debug_table import DebugTable, encode_debug_table
from tracemark.formats.engine_files import open_listed_engine
from tracemark.formats.engine_folder import ENGINE, ENGINES
from tracemark.formats.files import map_file
from tracemark.formats.manifest import MANIFEST_FILE, ONNX, ListedPart, ListedState, Manifest
from tracemark.formats.onnx_file import open_onnx
from tracemark.formats.records import DebugInfoRecord
from tracemark.formats.source_merging import merged_sources

BUNDLE = "bundle"

_DTYPES = (*np.typecodes["AllInteger"], *np.typecodes["AllFloat"], bool)
_ITEM_SIZES = {dtype.name: dtype.itemsize for dtype in map(np.dtype, _DTYPES)} | {"bfloat16": 2}


def open_bundle(folder: Path, manifest: Manifest) -> Artifact:
    if manifest.format not in (BUNDLE, ENGINES):
        raise ArtifactError(f"{folder} is not a bundle or a folder of engines: its format is {manifest.format!r}")
    if not manifest.entry_points or not manifest.parts:
        raise ArtifactError(f"{folder / MANIFEST_FILE} has no entry point to run")
    alone = [_open_part(folder, part) for part in manifest.parts]
    plan = _read_plan(folder / manifest.precision_plan) if manifest.precision_plan else ""
    return Artifact(
        str(folder),
        manifest.format,
        manifest.entry_points,
        {name: part for one in alone for name, part in one.parts.items()},
        tuple(_open_state(folder, state) for state in manifest.states),
        _bundle_table(folder, alone, plan) if manifest.format == BUNDLE else _engines_table(alone, plan),
        user_files={role: folder.absolute() / path for role, path in manifest.user_files.items()},
    )


def _open_part(folder: Path, listed: ListedPart) -> Artifact:
    if ENGINE in listed.files:
        return open_listed_engine(folder, listed)
    if ONNX not in listed.files:
        raise ArtifactError(f"{folder / MANIFEST_FILE} gives the part {listed.name!r} no ONNX file")
    alone = open_onnx(folder / listed.files[ONNX])
    if listed.name not in alone.parts or alone.parts[listed.name].signature != listed.signature:
        raise ArtifactError(f"{alone.path} is not the part {listed.name!r} that the manifest describes")
    return alone


def _read_plan(path: Path) -> str:
    try:
        return str(map_file(path), "utf-8")
    except UnicodeDecodeError as error:
        raise ArtifactError(f"{path} is damaged: it is not UTF-8 text") from error


def _bundle_table(folder: Path, parts: Sequence[Artifact], plan: str) -> bytes:
    if len(parts) == 1 and not plan:
        return parts[0].debug_table
    tables = [part.table for part in parts]
    if len({table.build_id for table in tables}) > 1:
        raise ArtifactError(f"the parts of {folder} are from different builds")
    records = tuple(record for table in tables for record in table.records)
    return encode_debug_table(
        replace(
            tables[0], records=records, sources=merged_sources(table.sources for table in tables), precision_plan=plan
        )
    )


def _engines_table(parts: Sequence[Artifact], plan: str) -> bytes:
    """Each engine is a build of its own, and one made from another exporter's ONNX has no ops on record."""
    tables = [part.table for part in parts]
    known = {record.identifier: record for table in tables for record in table.records}
    records = tuple(known.get(name, DebugInfoRecord(name, ())) for part in parts for name in part.parts if known)
    return encode_debug_table(
        DebugTable(records, merged_sources(table.sources for table in tables), precision_plan=plan)
    )


def _open_state(folder: Path, state: ListedState) -> State:
    spec = state.tensor
    sizes = [size for size in spec.shape if isinstance(size, int) and size >= 0]
    if spec.dtype not in _ITEM_SIZES or len(sizes) < len(spec.shape):
        raise ArtifactError(f"{folder / MANIFEST_FILE} is malformed: no state can be {spec}")
    return State(spec, partial(_initial_value, folder / state.file, _ITEM_SIZES[spec.dtype] * math.prod(sizes)))


def _initial_value(path: Path, length: int) -> memoryview:
    content = map_file(path, may_be_empty=True)
    if len(content) != length:
        raise ArtifactError(f"{path} does not fit the state: it has {len(content):,} bytes")
    return content
