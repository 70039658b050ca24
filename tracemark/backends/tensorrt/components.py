"""Finds and reads a pipeline's components, the ONNX files to build: in a config, a bundle's manifest or a folder."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tracemark.backends.build import Part, parse_graph, read_part
from tracemark.backends.tensorrt.graphs import held_precisions, onnx_signature
from tracemark.backends.tensorrt.settings import PRECISIONS
from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import HALF_PRECISIONS, Artifact
from tracemark.formats.bundle.manifest import DIGEST_FILE, ONNX, Manifest, manifest_folder, read_manifest
from tracemark.formats.bundle.reader import BUNDLE, open_bundle
from tracemark.formats.debug_table import DebugTable
from tracemark.formats.onnx.file import ForeignOnnx, open_onnx, stored_graph
from tracemark.formats.verification import verify_folder
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.json_files import VERSION_KEY, check_version, from_json, parse_json
from tracemark.support.listed_paths import path_fault

_CONFIG_FILE = "engines.json"
_VERSION = 1
_PRECISION_KEY = "precision"

_SUFFIX = re.compile(rf"[._-]({'|'.join(PRECISIONS)})$", re.IGNORECASE)
_DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True, slots=True)
class Component:
    files: tuple[str, ...]
    """The files that the component may be built from, in order of preference."""
    profiles: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Config:
    components: Mapping[str, Component]
    format_version: int = 1


@dataclass(frozen=True, slots=True)
class Layout:
    """The folder of a pipeline, and its components by name."""

    folder: Path
    components: Mapping[str, Component]
    bundle: Artifact | None = None
    """The bundle that the folder is, for its routes, states and user files. None also for one that lacks a part."""

    def chosen_file(self, name: str) -> Path | None:
        """Return the component's first file that exists. A broken link counts, so it fails and is not skipped."""
        paths = (self.folder / file for file in self.components[name].files)
        return next(filter(os.path.lexists, paths), None)


@dataclass(frozen=True, slots=True)
class Source:
    """The contents of a component's ONNX file, and the precision that it is to be checked against."""

    path: Path
    part: Part
    table: DebugTable
    precision: str | None
    precision_source: Literal["metadata", "file name", "default"] | None


def find_layout(source: PathLike, config: PathLike | None) -> Layout:
    """Find the components in `config`, or else in a manifest, in engines.json, or as the folder's ONNX files."""
    folder = manifest_folder(source)
    if folder is None or not folder.is_dir():
        problem = "is not a folder" if os.path.lexists(source) else "does not exist"
        raise ArtifactError(f"{path_text(source)} {problem}; engines are built from a folder of ONNX files")
    if config is not None:
        return Layout(folder, _read_config(config))
    if manifest := _own_manifest(folder):
        return _of_bundle(folder, manifest)
    if os.path.lexists(folder / _CONFIG_FILE):
        return Layout(folder, _read_config(folder / _CONFIG_FILE))
    return Layout(folder, _every_onnx_file(folder))


def read_source(path: Path, name: str, default_precision: str | None, bundle_plan: str) -> Source:
    """Read a component's graph, records and stated precision. The part and its record take the component's name."""
    try:
        part, table = _read(path, name)
    except (KeyError, ValueError) as error:
        raise ArtifactError(f"{path} is not a whole ONNX model") from error
    if stated := _stated_precision(part, table.precision_plan or bundle_plan):
        return Source(path, part, table, stated, "metadata")
    if suffix := _SUFFIX.search(path.stem):
        return Source(path, part, table, suffix[1].lower(), "file name")
    return Source(path, part, table, default_precision, "default" if default_precision else None)


def _read_config(path: PathLike) -> dict[str, Component]:
    try:
        stored = parse_json(map_file(path))
        if isinstance(stored, dict) and VERSION_KEY in stored:
            check_version(path_text(path), stored[VERSION_KEY], _VERSION)
        components = from_json(_Config, stored).components
        if not components:
            raise ValueError("it has no components")
        return {name: _checked(name, component) for name, component in components.items()}
    except ValueError as error:
        raise UsageError(f"{path_text(path)} cannot be read as a pipeline's config: {error}") from error


def _checked(name: str, component: Component) -> Component:
    if not name or not name.isprintable() or ":" in name:
        raise ValueError(f"the name {name!r} is empty, or has a colon or a control character")
    if not component.files:
        raise ValueError(f"the component {name!r} has no files")
    files = tuple(file.replace("\\", "/").removeprefix("./") for file in component.files)
    for file in files:
        if fault := path_fault(file):
            raise ValueError(f"the file {file!r} of {name!r} must be inside the ONNX folder, but its path {fault}")
    return Component(files, component.profiles)


def _own_manifest(folder: Path) -> Manifest | None:
    """Read the folder's manifest, if Tracemark wrote it. Other exporters write a manifest.json, but not its digest."""
    try:
        return read_manifest(folder)
    except ArtifactError:
        if os.path.lexists(folder / DIGEST_FILE):
            raise
        return None


def _of_bundle(folder: Path, manifest: Manifest) -> Layout:
    if manifest.format != BUNDLE or not all(ONNX in part.files for part in manifest.parts):
        raise ArtifactError(f"{folder} is not a bundle of ONNX parts: its manifest's format is {manifest.format!r}")
    layout = Layout(folder, {part.name: Component((part.files[ONNX],)) for part in manifest.parts})
    if not all(map(layout.chosen_file, layout.components)):
        return layout
    # The new manifest must not vouch for damaged weights.
    return Layout(folder, layout.components, open_bundle(folder, verify_folder(folder, None)[0]))


def _every_onnx_file(folder: Path) -> dict[str, Component]:
    try:
        paths = sorted(one for one in folder.iterdir() if one.suffix.lower() == ".onnx" and one.name[0] != ".")
    except OSError as error:
        raise ArtifactError(f"cannot read {folder}: {error.strerror}") from error
    if not paths:
        raise ArtifactError(f"{folder} holds no ONNX file; any in its subfolders must be named in {_CONFIG_FILE}")
    stems = [path.stem for path in paths]
    return {path.stem if stems.count(path.stem) == 1 else path.name: Component((path.name,)) for path in paths}


def _read(path: Path, name: str) -> tuple[Part, DebugTable]:
    try:
        ours = open_onnx(path)
    except ForeignOnnx:
        graph = stored_graph(path)
        return read_part(onnx_signature(parse_graph(graph), name), graph), DebugTable()
    (stored,) = ours.parts.values()
    records = tuple(replace(record, identifier=name) for record in ours.table.records)
    return read_part(replace(stored.signature, name=name), stored.graph()), replace(ours.table, records=records)


def _stated_precision(part: Part, plan: str) -> str | None:
    metadata = {entry.key: entry.value.strip().lower() for entry in part.proto.metadata_props}
    if stated := metadata.get(_PRECISION_KEY):
        return _DTYPE_NAMES.get(stated, stated)
    claims = metadata.get(HALF_PRECISIONS, "").split()[:1]
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        claims.insert(0, json.loads(plan)["precision"].partition("-")[0])
    if not claims:
        return None
    # A plan is for a whole program, and its rules may have given this part other types than the rest.
    held = held_precisions([part])
    return next(
        (one for one in (*claims, *reversed(held)) if one in held and one != "fp32" and one in PRECISIONS), "fp32"
    )
