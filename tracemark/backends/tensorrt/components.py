"""Finds the components of a pipeline: in a config, in a bundle's manifest, or as the ONNX files of a folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.artifact import Artifact
from tracemark.formats.bundle.manifest import DIGEST_FILE, ONNX, Manifest, manifest_folder, read_manifest
from tracemark.formats.bundle.reader import BUNDLE, open_bundle
from tracemark.formats.json_text import parse_json
from tracemark.formats.verification import verify_folder
from tracemark.formats.versions import VERSION_KEY, check_version
from tracemark.support.files import PathLike, map_file, path_text
from tracemark.support.json_files import from_json
from tracemark.support.listed_paths import path_fault

CONFIG_FILE = "engines.json"

_VERSION = 1


@dataclass(frozen=True, slots=True)
class Component:
    files: tuple[str, ...]
    """Alternatives, in order of preference."""
    profiles: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Config:
    components: Mapping[str, Component]
    format_version: int = 1


@dataclass(frozen=True, slots=True)
class Layout:
    folder: Path
    components: Mapping[str, Component]
    bundle: Artifact | None = None
    """For its wiring, states and user files. None for a bundle that lacks a part, which cannot be finished anyway."""

    def chosen_file(self, name: str) -> Path | None:
        """A link to nothing counts, so that it fails instead of giving way to the next alternative."""
        paths = (self.folder / file for file in self.components[name].files)
        return next(filter(os.path.lexists, paths), None)


def find_layout(source: PathLike, config: PathLike | None) -> Layout:
    folder = manifest_folder(source)
    if folder is None or not folder.is_dir():
        problem = "is not a folder" if os.path.lexists(source) else "does not exist"
        raise ArtifactError(f"{path_text(source)} {problem}; engines are built from a folder of ONNX files")
    if config is not None:
        return Layout(folder, _read_config(config))
    if manifest := _own_manifest(folder):
        return _of_bundle(folder, manifest)
    if os.path.lexists(folder / CONFIG_FILE):
        return Layout(folder, _read_config(folder / CONFIG_FILE))
    return Layout(folder, _every_onnx_file(folder))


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
    """Other exporters write a manifest.json too, but not its digest."""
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
        raise ArtifactError(f"{folder} holds no ONNX file; any in its subfolders must be named in {CONFIG_FILE}")
    stems = [path.stem for path in paths]
    return {path.stem if stems.count(path.stem) == 1 else path.name: Component((path.name,)) for path in paths}
