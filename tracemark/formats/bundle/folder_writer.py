"""Writes a folder with a manifest, which appears whole or not at all, and lists what such a folder really holds."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, cast

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.bundle.folder_switch import is_switched_off
from tracemark.formats.bundle.manifest import (
    DIGEST_FILE,
    MANIFEST_FILE,
    ListedFile,
    Manifest,
    encode_manifest,
    read_manifest,
)
from tracemark.support.files import PathLike, file_sha256, path_text, reading, writing
from tracemark.support.listed_paths import folded, is_litter, path_fault
from tracemark.support.staging import Approval, Staging, is_staging, rename, staging_for, sync
from tracemark.version import VERSION

_COPY_CHUNK = 1 << 20
_MOVING = "moving"


class FolderWriter:
    """The writer that `new_folder` yields. It hashes each file as it is written, for the manifest."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[str, ListedFile] = {}
        self._taken = {MANIFEST_FILE, DIGEST_FILE}

    @property
    def total_bytes(self) -> int:
        return sum(one.bytes for one in self._files.values())

    def is_taken(self, path: str) -> bool:
        """Return whether a file or a folder has this path, or one that some file system takes for it."""
        return folded(path) in self._taken

    @contextmanager
    def create(self, path: str, role: str) -> Iterator[BinaryIO]:
        """Create a listed file, and yield it open for writing. It can seek only forwards."""
        with self._claim(path).open("xb") as file:
            hashed = _HashedFile(file)
            yield cast(BinaryIO, hashed)
            self._files[path] = ListedFile(path, role, file.tell(), hashed.digest.hexdigest())

    @contextmanager
    def made_at(self, path: str, role: str) -> Iterator[Path]:
        """Yield the place at which another writer is to make a listed file, which is then read to be hashed."""
        yield (place := self._claim(path))
        self._files[path] = ListedFile(path, role, place.stat().st_size, file_sha256(place))

    def _claim(self, path: str) -> Path:
        if fault := path_fault(path) or (self.is_taken(path) and "is taken by another file"):
            raise UsageError(f"the path {path!r} {fault}")
        components = folded(path).split("/")
        self._taken.update("/".join(components[: depth + 1]) for depth in range(len(components)))
        (self._root / path).parent.mkdir(parents=True, exist_ok=True)
        return self._root / path

    def write(self, path: str, role: str, content: bytes | memoryview) -> str:
        """Write a listed file, and return `path` for the section of the manifest that refers to it."""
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
def new_folder(path: PathLike, approve: Approval | None = None) -> Iterator[FolderWriter]:
    """Write in a hidden folder, which becomes `path` once the block has succeeded. `path` must be new or empty."""
    name, target = path_text(path), Path(os.path.realpath(path_text(path)))
    with writing(name):
        must_stay = _must_stay(target)
        with staging_for(target / MANIFEST_FILE, _move_back) if must_stay else staging_for(target) as staging:
            _require_vacant(name, target)
            staging.new.mkdir()
            yield FolderWriter(staging.new)
            if approve:
                approve(staging.new)
            with staging.turn():
                _require_vacant(name, target)
                (_move_in if must_stay else _replace)(staging)


def refuse_if_taken(path: PathLike) -> None:
    """Fail before long work where `new_folder` would. A folder with an unfinished save may yet be cleared."""
    name, target = path_text(path), Path(os.path.realpath(path_text(path)))
    with writing(name):
        if not (target.is_dir() and any(map(is_staging, os.listdir(target)))):
            _require_vacant(name, target)


def _require_vacant(name: str, target: Path) -> None:
    if target.is_dir():
        if held := sorted(one for one in os.listdir(target) if not is_staging(one)):
            raise ArtifactError(f"{name} must be new or empty, but it holds {held[0]!r}")
    elif os.path.lexists(target):
        raise ArtifactError(f"{name} must be a new or empty folder, but it is a file")


def _must_stay(target: Path) -> bool:
    """Return whether a folder must be filled rather than replaced, as a mount point or the working directory must."""
    return target.is_dir() and (
        os.path.ismount(target)
        or target.samefile(os.curdir)
        or not os.access(target.parent, os.W_OK)
        or any(map(is_staging, os.listdir(target)))
    )


def _replace(staging: Staging) -> None:
    if sys.platform == "win32" and staging.target.is_dir():
        staging.target.rmdir()
    staging.commit()


def _move_in(staging: Staging) -> None:
    """Move the staged files into the folder. The manifest goes last, so that it never looks complete too early."""
    (staging.folder / _MOVING).touch()
    sync(staging.folder)
    for entry in sorted(staging.new.iterdir(), key=lambda one: one.name == MANIFEST_FILE):
        rename(entry, staging.folder.parent / entry.name)


def _move_back(staging: Staging) -> None:
    """Take back the files of a `_move_in` that stopped half-way, which would keep the next save out."""
    if (staging.folder / _MOVING).exists() and (staging.new / MANIFEST_FILE).exists():
        for name in {DIGEST_FILE, *(one.path.partition("/")[0] for one in read_manifest(staging.new).files)}:
            if os.path.lexists(moved := staging.folder.parent / name) and not (staging.new / name).exists():
                moved.rename(staging.new / name)
        (staging.folder / _MOVING).unlink()


def _chunks(source: PathLike) -> Iterator[bytes]:
    """Yield a file's bytes. Being a generator keeps a failure to write from being reported as one to read."""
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


_LONGEST_LINK_CHAIN = 40


class Boundary:
    """The places to which a folder's links may lead: inside it, or to a store that the whole folder is a view of.

    Such a store is the `blobs` beside a Hugging Face snapshot, or wherever the manifest is itself a link to.
    """

    def __init__(self, folder: Path) -> None:
        self._root = Path(os.path.realpath(folder))
        blobs = [above.with_name("blobs") for above in self._root.parents if above.name == "snapshots"]
        self._allowed = [self._root, self._exit(MANIFEST_FILE).parent, *(Path(os.path.realpath(one)) for one in blobs)]

    def escape(self, path: str) -> Path | None:
        """Return where the path leads if that is out of bounds, and otherwise None."""
        landing = self._exit(path)
        return None if any(map(landing.is_relative_to, self._allowed)) else landing

    def _exit(self, path: str) -> Path:
        """Follow links only as far as the first place outside: where a store keeps its files is its own affair."""
        place = self._root / path
        for _ in range(_LONGEST_LINK_CHAIN):
            place = Path(os.path.realpath(place.parent), place.name)
            if not place.is_relative_to(self._root) or not os.path.islink(place):
                break
            place = place.parent / place.readlink()
        return place


def unlisted_files(folder: Path, manifest: Manifest) -> Iterator[str]:
    listed = {folded(path): path for path in (MANIFEST_FILE, DIGEST_FILE, *(one.path for one in manifest.files))}
    listed_folders = set(map(folded, manifest.folders()))
    pending = [""]
    while pending:
        prefix = pending.pop()
        for entry in _entries(folder / prefix):
            path = prefix + entry.name
            # A link to a folder is followed only on the way to a listed file, so no cycle of them is.
            is_followed = not entry.is_symlink() or folded(path) in listed_folders
            if is_followed and os.path.isdir(entry):
                pending += [] if is_litter(path, is_folder=True) else [f"{path}/"]
            elif is_litter(path, is_folder=False) or is_switched_off(folder / path):
                continue
            elif not _is_spelling_of(folder, path, listed.get(folded(path))):
                yield path


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ArtifactError(f"cannot read {folder}: {error.strerror}") from error


def _is_spelling_of(folder: Path, found: str, listed: str | None) -> bool:
    """Return whether two names are one file. Some file systems change the case or Unicode form of a name."""
    if listed is None or listed == found:
        return listed == found
    try:
        return os.path.samestat(os.lstat(folder / found), os.lstat(folder / listed))
    except OSError:
        return False
