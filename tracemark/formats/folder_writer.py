"""Writes a folder with a manifest, which appears whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, cast

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.files import PathLike, partial_in, path_text, reading
from tracemark.formats.listed_paths import folded, path_fault
from tracemark.formats.manifest import DIGEST_FILE, MANIFEST_FILE, ListedFile, Manifest, encode_manifest
from tracemark.version import VERSION

_COPY_CHUNK = 1 << 20


class FolderWriter:
    """Get one from `new_folder`. It hashes each file as it is written."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[str, ListedFile] = {}
        self._taken = {MANIFEST_FILE, DIGEST_FILE}

    @property
    def total_bytes(self) -> int:
        return sum(one.bytes for one in self._files.values())

    def is_taken(self, path: str) -> bool:
        """Whether a file or a folder has this path, or one that some file system takes for it."""
        return folded(path) in self._taken

    @contextmanager
    def create(self, path: str, role: str) -> Iterator[BinaryIO]:
        """A new listed file, which can seek only forwards."""
        if fault := path_fault(path) or (self.is_taken(path) and "is taken by another file"):
            raise UsageError(f"the path {path!r} {fault}")
        components = folded(path).split("/")
        self._taken.update("/".join(components[: depth + 1]) for depth in range(len(components)))
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        with (self._root / path).open("xb") as file:
            hashed = _HashedFile(file)
            yield cast(BinaryIO, hashed)
            self._files[path] = ListedFile(path, role, file.tell(), hashed.digest.hexdigest())

    def write(self, path: str, role: str, content: bytes | memoryview) -> str:
        """Returns `path`, for the section that refers to it."""
        with self.create(path, role) as file:
            file.write(content)
        return path

    def copy(self, path: str, role: str, source: PathLike) -> str:
        with self.create(path, role) as file:
            for chunk in _chunks(source):
                file.write(chunk)
        return path

    def finish(self, format: str, packages: Iterable[str], **sections: Any) -> Manifest:
        """Write the manifest, with the versions of those `packages` that are installed. See `Manifest` for sections."""
        versions = {"tracemark": VERSION}
        for package in packages:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        files = tuple(self._files[path] for path in sorted(self._files))
        manifest = Manifest(format, versions, self.total_bytes, files, **sections)
        encoded = encode_manifest(manifest)
        (self._root / DIGEST_FILE).write_bytes(f"{hashlib.sha256(encoded).hexdigest()}  {MANIFEST_FILE}\n".encode())
        (self._root / MANIFEST_FILE).write_bytes(encoded)
        return manifest


@contextmanager
def new_folder(path: PathLike) -> Iterator[FolderWriter]:
    """Write in a hidden folder, which becomes `path` once the block has succeeded. `path` must be new or empty."""
    name, target = path_text(path), Path(os.path.realpath(path_text(path)))
    try:
        _require_vacant(name, target)
        must_stay = _must_stay(target)
        staging = partial_in(target if must_stay else target.parent)
        staging.mkdir(parents=True)
        try:
            yield FolderWriter(staging)
            _require_vacant(name, target, staging)
            (_move_contents if must_stay else _replace)(staging, target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise ArtifactError(f"cannot write {name}: {error.strerror}") from error


def _require_vacant(name: str, target: Path, staging: Path | None = None) -> None:
    if target.is_dir():
        if held := sorted(one.name for one in target.iterdir() if one != staging):
            raise ArtifactError(f"{name} must be new or empty, but it holds {held[0]!r}")
    elif os.path.lexists(target):
        raise ArtifactError(f"{name} must be a new or empty folder, but it is a file")


def _must_stay(target: Path) -> bool:
    """A mount point cannot be replaced, and replacing the working directory would strand the processes in it."""
    return target.is_dir() and (
        os.path.ismount(target) or target.samefile(os.curdir) or not os.access(target.parent, os.W_OK)
    )


def _replace(staging: Path, target: Path) -> None:
    if target.is_dir():
        shutil.copymode(target, staging)
        target.rmdir()
    staging.rename(target)


def _move_contents(staging: Path, target: Path) -> None:
    """The manifest goes last, so that nothing takes the folder for complete before it is."""
    for entry in sorted(staging.iterdir(), key=lambda one: one.name == MANIFEST_FILE):
        entry.rename(target / entry.name)


def _chunks(source: PathLike) -> Iterator[bytes]:
    """A generator, so that a failure to write is not reported as one to read."""
    with reading(source) as file:
        while chunk := file.read(_COPY_CHUNK):
            yield chunk


class _HashedFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def write(self, content: bytes | memoryview) -> int:
        self.digest.update(content)
        return self._file.write(content)

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, position: int) -> int:
        self.write(bytes(position - self.tell()))
        return position
