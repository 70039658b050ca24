"""Reads and writes the manifest, a JSON file that lists the files and parts of a bundle or of a folder of engines."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tracemark.errors import ArtifactError
from tracemark.signatures.signature import Route, Signature, TensorSpec
from tracemark.support.files import PathLike, path_text, reading
from tracemark.support.json_files import VERSION_KEY, check_version, from_json, member, parse_json
from tracemark.support.limits import LARGEST_TEXT, MIB
from tracemark.support.listed_paths import folded, path_fault

MANIFEST_FILE = "manifest.json"
DIGEST_FILE = "manifest.sha256"
SHA256 = re.compile(r"[0-9a-f]{64}")
ONNX = "onnx"
"""The kind of a part's file, and its role, when it is an ONNX model."""
ONNX_DATA = "onnx_data"
"""The role of a file that holds the weights of ONNX models."""
ENGINES = "tensorrt"
"""The manifest's format for a folder of TensorRT engines."""
HUB = "hub"
"""The manifest's format for a folder in the layout that other libraries read."""
TRITON = "triton"
"""The manifest's format for a model repository of Triton's."""
TRITON_CONFIG = "triton_config"
"""The role of a file that only Triton reads, and that its operator may edit."""
ENGINE, SYMBOLS = "engine", "symbols"
"""The kinds of an engine's files, which are also their roles and their suffixes."""

_VERSION = 1


@dataclass(frozen=True, slots=True)
class ListedFile:
    path: str
    role: str
    bytes: int
    sha256: str


@dataclass(frozen=True, slots=True)
class ListedPart:
    name: str
    files: Mapping[str, str]
    """The paths of the part's files by kind, such as "onnx" or "engine"."""
    signature: Signature | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    """How the part was built, in whatever JSON suits its back end."""


@dataclass(frozen=True, slots=True)
class ListedState:
    tensor: TensorSpec
    file: str


@dataclass(frozen=True, slots=True)
class Manifest:
    format: str
    """The kind of folder, such as "bundle"."""
    versions: Mapping[str, str]
    total_bytes: int
    files: tuple[ListedFile, ...]
    parts: tuple[ListedPart, ...]
    entry_points: tuple[Route, ...] = ()
    states: tuple[ListedState, ...] = ()
    precision_plan: str | None = None
    user_files: Mapping[str, str] = field(default_factory=dict)
    """The path of a file or of a folder, by role."""

    def references(self) -> Iterator[tuple[str, str]]:
        """Yield each path that a section other than `files` names, with words for what names it."""
        for part in self.parts:
            yield from ((path, f"the part {part.name!r}") for path in part.files.values())
        yield from ((state.file, f"the state {state.tensor.name!r}") for state in self.states)
        if self.precision_plan is not None:
            yield self.precision_plan, "precision_plan"
        yield from ((path, f"the role {role!r}") for role, path in self.user_files.items())

    def folders(self) -> set[str]:
        """Return the folders that hold a listed file, at any depth."""
        return {one.path[: slash.start()] for one in self.files for slash in re.finditer("/", one.path)}


def manifest_folder(path: PathLike) -> Path | None:
    """Return the folder that the path is, or whose manifest it names, or else None. Links are not resolved."""
    if os.path.isdir(path_text(path)):
        return Path(path)
    return Path(path).parent if Path(path).name == MANIFEST_FILE else None


def encode_manifest(manifest: Manifest) -> bytes:
    encoded = json.dumps({VERSION_KEY: _VERSION, **asdict(manifest)}, indent=2).encode() + b"\n"
    if len(encoded) > LARGEST_TEXT:
        raise ArtifactError(f"a manifest of {len(manifest.files):,} files is over {LARGEST_TEXT // MIB} MiB")
    return encoded


def read_manifest(folder: Path) -> Manifest:
    """Read a folder's manifest, without checking any digest."""
    return decode_manifest(manifest_bytes(folder), folder / MANIFEST_FILE)


def manifest_bytes(folder: Path) -> bytes:
    path = folder / MANIFEST_FILE
    if os.path.isdir(folder) and not os.path.lexists(path):
        raise ArtifactError(f"{folder} has no {MANIFEST_FILE}, so it is not a bundle or a finished folder of engines")
    with reading(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > LARGEST_TEXT:
            raise ArtifactError(f"{path} is over {LARGEST_TEXT // MIB} MiB, too large for a manifest")
        if not size:
            raise ArtifactError(f"{path} is empty")
        return file.read(size)


def decode_manifest(encoded: bytes, path: Path) -> Manifest:
    """Parse and validate a manifest. Every path in the result is listed, and is safe to join to the folder."""
    try:
        stored = parse_json(encoded)
    except ValueError as error:
        raise ArtifactError(f"{path} cannot be read as JSON: {error}") from error
    try:
        check_version(str(path), member(stored, VERSION_KEY), _VERSION)
    except ValueError as error:
        raise ArtifactError(f"{path} is not a Tracemark manifest: {error}") from error
    del stored[VERSION_KEY]
    try:
        manifest = from_json(Manifest, stored)
    except ValueError as error:
        raise ArtifactError(f"{path} is malformed: {error}") from error
    for faults in (_file_faults, _reference_faults):
        if fault := next(faults(manifest), None):
            raise ArtifactError(f"{path} {fault}")
    return manifest


def omission(path: str, referrer: str) -> str:
    """Return the end of a sentence that says that the manifest lacks a path."""
    return f"omits {path[:200]!r}, which {referrer} refers to"


def _file_faults(manifest: Manifest) -> Iterator[str]:
    seen = {name: name for name in (MANIFEST_FILE, DIGEST_FILE)}
    for one in manifest.files:
        if fault := path_fault(one.path):
            yield f"lists the path {one.path[:200]!r}, which {fault}"
        if one.path.encode(sys.getfilesystemencoding(), "ignore").decode(sys.getfilesystemencoding()) != one.path:
            yield f"lists the path {one.path[:200]!r}, which this locale cannot spell; set PYTHONUTF8=1"
        if twin := seen.get(folded(one.path)):
            yield f"lists a duplicate path, {one.path!r}" + (f", which can be {twin!r}" if twin != one.path else "")
        if one.bytes < 0 or not SHA256.fullmatch(one.sha256):
            yield f"is malformed: the size or the SHA-256 of {one.path!r} is not one"
        seen[folded(one.path)] = one.path


def _reference_faults(manifest: Manifest) -> Iterator[str]:
    listed = {one.path for one in manifest.files} | manifest.folders().intersection(manifest.user_files.values())
    yield from (omission(path, referrer) for path, referrer in manifest.references() if path not in listed)
    parts = Counter(part.name for part in manifest.parts)
    entry_points = Counter(route.signature.name for route in manifest.entry_points)
    states = Counter(state.tensor.name for state in manifest.states)
    for kind, names in (("parts", parts), ("entry points", entry_points), ("states", states)):
        yield from (f"has two {kind} named {name!r}" for name, count in names.items() if count > 1)
    for route in manifest.entry_points:
        for step in (step for step in route.steps if step.part not in parts):
            yield f"omits the part {step.part!r}, which the entry point {route.signature.name!r} runs"
