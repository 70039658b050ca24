"""What is really in a manifest's folder: where its links lead, and which files the manifest does not list."""

import os
from collections.abc import Iterator
from pathlib import Path

from tracemark.errors import ArtifactError
from tracemark.formats.bundle.folder_switch import is_switched_off
from tracemark.formats.bundle.manifest import DIGEST_FILE, MANIFEST_FILE, Manifest
from tracemark.support.listed_paths import folded, is_litter

_LONGEST_LINK_CHAIN = 40


class Boundary:
    """Links may lead out of the folder only to a store that the whole folder is a view of.

    That is the `blobs` beside a Hugging Face snapshot, or wherever the manifest is itself a link to.
    """

    def __init__(self, folder: Path) -> None:
        self._root = Path(os.path.realpath(folder))
        blobs = [above.with_name("blobs") for above in self._root.parents if above.name == "snapshots"]
        self._allowed = [self._root, self._exit(MANIFEST_FILE).parent, *(Path(os.path.realpath(one)) for one in blobs)]

    def escape(self, path: str) -> Path | None:
        """Where the path leads, if that is out of bounds."""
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
    """Some file systems give a name back in another case or Unicode form than it was written in."""
    if listed is None or listed == found:
        return listed == found
    try:
        return os.path.samestat(os.lstat(folder / found), os.lstat(folder / listed))
    except OSError:
        return False
