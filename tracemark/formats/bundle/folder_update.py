"""Rewrites a folder with a manifest in place, keeping the parts that are still good.

A hidden folder has a note of the parts that a later run may keep, and the files of those that are out of view. So a
failure or a kill loses no finished part. A finished folder stays as it is until the new one takes its place in one
step; any other gets each part as it comes, and its manifest last.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracemark.errors import ArtifactError
from tracemark.formats.bundle.folder_switch import can_switch, finish_or_undo_switch, remove_empty_parents, switch_files
from tracemark.formats.bundle.folder_writer import FolderWriter, unlisted_files
from tracemark.formats.bundle.manifest import (
    DIGEST_FILE,
    MANIFEST_FILE,
    ListedPart,
    Manifest,
    encode_manifest,
    read_manifest,
)
from tracemark.support.files import PathLike, file_sha256, path_text, writing
from tracemark.support.listed_paths import UNFINISHED, folded
from tracemark.support.staging import Staging, rename, staging_for, sync

_MARKERS = (DIGEST_FILE, MANIFEST_FILE)
_REFUSAL = "must be new or empty, or hold only an earlier run's files, but it"


class FolderUpdate(FolderWriter):
    """The writer that `updated_folder` yields. A file is safe, and whole, from the next `publish` or `finish`."""

    def __init__(self, folder: Path, staging: Staging, format: str) -> None:
        super().__init__(staging.new)
        self._folder, self._staging, self._format = folder, staging, format
        self._work, self._aside = folder / UNFINISHED, folder / UNFINISHED / "files"
        finished, noted = (_manifest_in(one, folder, format) for one in (folder, self._work))
        earlier = noted or finished or Manifest(format, {}, 0, (), ())
        if stranger := next(unlisted_files(folder, finished or earlier), None):
            raise ArtifactError(f"{folder} {_REFUSAL} holds {stranger!r}")
        self._is_finished = finished is not None
        self._in_view = {one.path for one in (finished or earlier).files}
        self._known_files = {folded(one.path): one for one in earlier.files}
        self._known_parts = {part.name: part for part in earlier.parts}
        self._places: dict[str, Path] = {}
        self._root.mkdir()

    def earlier_part(self, name: str) -> ListedPart | None:
        return self._known_parts.get(name)

    def keep(self, part: ListedPart) -> bool:
        """List an earlier part's files again, if they are as they were written. Return whether they are."""
        files, places = [self._known_files[folded(path)] for path in part.files.values()], {}
        for one in files:
            present = (place for place in (self._folder, self._aside) if (place / one.path).is_file())
            intact = next((place for place in present if file_sha256(place / one.path) == one.sha256), None)
            if intact is None or self.is_taken(one.path):
                return False
            places[one.path] = intact
        self._files |= {one.path: one for one in files}
        self._taken.update(map(folded, places))
        self._places |= places
        self._show()
        return True

    def publish(self, *parts: ListedPart) -> None:
        """Keep the files written so far. The note goes first, so that it never lacks one of them."""
        new = {folded(path): one for path, one in self._files.items() if path not in self._places}
        if not self._is_finished:
            self._set_aside(self._known_files[key].path for key in new.keys() & self._known_files.keys())
        self._known_files |= new
        known = self._known_parts.values()
        whole = (part for part in known if new.keys().isdisjoint(map(folded, part.files.values())))
        self._known_parts = {part.name: part for part in (*whole, *parts)}
        self._write_note()
        for one in new.values():
            _move(self._root / one.path, self._aside / one.path)
            self._places[one.path] = self._aside
        self._show()

    def abandon(self) -> None:
        """Leave the folder unfinished, with only this run's files in view."""
        if self._is_finished:
            self._write_note()
            for marker in reversed(_MARKERS):
                (self._folder / marker).unlink(missing_ok=True)
            self._is_finished = False
        self._set_aside(self._unused())
        self._show()

    def finish(self, format: str, packages: Iterable[str], **sections: Any) -> Manifest:
        self.publish()
        manifest = super().finish(format, packages, **sections)
        markers = {marker: self._root / marker for marker in _MARKERS}
        if self._is_finished and can_switch(self._staging):
            waiting = {path: place / path for path, place in self._places.items() if place == self._aside}
            switch_files(self._staging, waiting | markers, self._unused())
        else:
            self.abandon()
            for marker, source in markers.items():
                _move(source, self._folder / marker)
        shutil.rmtree(self._work)
        return manifest

    def close(self) -> None:
        """Remove the hidden folder, unless a later run has a use for it."""
        has_files = any(path.is_file() for path in self._aside.rglob("*"))
        if not has_files and (self._is_finished or not os.path.exists(self._work / MANIFEST_FILE)):
            shutil.rmtree(self._work, ignore_errors=True)

    def _unused(self) -> list[str]:
        return sorted(self._in_view - self._places.keys())

    def _show(self) -> None:
        for path, place in self._places.items():
            if place == self._aside and not self._is_finished:
                _move(place / path, self._folder / path)
                self._places[path] = self._folder

    def _set_aside(self, paths: Iterable[str]) -> None:
        for path in (path for path in paths if os.path.lexists(self._folder / path)):
            _move(self._folder / path, self._aside / path)
            remove_empty_parents(self._folder, Path(path))
            self._in_view.discard(path)

    def _write_note(self) -> None:
        files, parts = tuple(self._known_files.values()), tuple(self._known_parts.values())
        note = self._staging.folder / "note"
        note.write_bytes(encode_manifest(Manifest(self._format, {}, sum(one.bytes for one in files), files, parts)))
        _move(note, self._work / MANIFEST_FILE)


@contextmanager
def updated_folder(path: PathLike, format: str) -> Iterator[FolderUpdate]:
    """Yield a writer for a folder that is new, empty or left by an earlier run in that format. Runs take turns."""
    folder = Path(path_text(path))
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise ArtifactError(f"{folder} {_REFUSAL} is a file")
    with writing(path), staging_for(folder / MANIFEST_FILE) as staging, staging.turn():
        finish_or_undo_switch(folder)
        update = FolderUpdate(folder, staging, format)
        try:
            yield update
        finally:
            update.close()


def _manifest_in(place: Path, folder: Path, format: str) -> Manifest | None:
    manifest = read_manifest(place) if os.path.lexists(place / MANIFEST_FILE) else None
    if manifest and manifest.format != format:
        raise ArtifactError(f"{folder} {_REFUSAL} is a {manifest.format}")
    return manifest


def _move(source: Path, target: Path) -> None:
    sync(source)
    rename(source, target)
