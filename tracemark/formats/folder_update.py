"""Rewrites a folder with a manifest in place, keeping the parts that are still good.

Until the work is finished, the manifest lies in a hidden folder, where it is a note of the parts that a later run may
keep. So the folder is never marked complete when it is not, and a failure or a kill loses no finished part.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tracemark.errors import ArtifactError
from tracemark.formats.files import PathLike, file_sha256, path_text, replacing
from tracemark.formats.folder_contents import unlisted_files
from tracemark.formats.folder_writer import FolderWriter
from tracemark.formats.listed_paths import folded
from tracemark.formats.manifest import DIGEST_FILE, MANIFEST_FILE, ListedPart, Manifest, encode_manifest, read_manifest

UNFINISHED = ".unfinished"


class FolderUpdate(FolderWriter):
    """Get one from `updated_folder`. A file that it writes appears, whole, at the next `publish` or `finish`."""

    def __init__(self, folder: Path, earlier: Manifest) -> None:
        self._folder, self._work, self._format = folder, folder / UNFINISHED, earlier.format
        super().__init__(self._work / "new")
        self._aside = self._work / "old"
        self._known_files = {folded(one.path): one for one in earlier.files}
        self._known_parts = {part.name: part for part in earlier.parts}
        self._published: set[str] = set()
        self._work.mkdir(parents=True, exist_ok=True)
        self._write_note()
        for marker in (MANIFEST_FILE, DIGEST_FILE):
            (folder / marker).unlink(missing_ok=True)
        shutil.rmtree(self._root, ignore_errors=True)
        self._root.mkdir()

    def earlier_part(self, name: str) -> ListedPart | None:
        return self._known_parts.get(name)

    def keep(self, part: ListedPart) -> bool:
        """List an earlier part's files again, if they are as they were written."""
        files = [self._known_files[folded(path)] for path in part.files.values()]
        for one in files:
            path = self._folder / one.path
            if not os.path.lexists(path) and (self._aside / one.path).is_file():
                _move(self._aside / one.path, path)
            if self.is_taken(one.path) or not path.is_file() or file_sha256(path) != one.sha256:
                return False
        for one in files:
            self._files[one.path] = one
            self._taken.add(folded(one.path))
            self._published.add(one.path)
        return True

    def publish(self, *parts: ListedPart) -> None:
        """Move the files written so far into place. The note goes first, so that it never lacks one of them."""
        new = {folded(path): one for path, one in self._files.items() if path not in self._published}
        self._set_aside(self._known_files[key].path for key in new.keys() & self._known_files.keys())
        self._known_files |= new
        known = self._known_parts.values()
        whole = (part for part in known if new.keys().isdisjoint(map(folded, part.files.values())))
        self._known_parts = {part.name: part for part in (*whole, *parts)}
        self._write_note()
        for one in new.values():
            _move(self._root / one.path, self._folder / one.path)
            self._published.add(one.path)

    def abandon(self) -> None:
        """Leave the folder unfinished, with only this run's files in view."""
        self._set_aside_unused()
        shutil.rmtree(self._root if self._known_files else self._work)

    def finish(self, format: str, packages: Iterable[str], **sections: Any) -> Manifest:
        self.publish()
        self._set_aside_unused()
        manifest = super().finish(format, packages, **sections)
        for marker in (DIGEST_FILE, MANIFEST_FILE):
            _move(self._root / marker, self._folder / marker)
        shutil.rmtree(self._work)
        return manifest

    def _set_aside_unused(self) -> None:
        self._set_aside(one.path for one in self._known_files.values() if one.path not in self._published)

    def _set_aside(self, paths: Iterable[str]) -> None:
        for path in (path for path in paths if os.path.lexists(self._folder / path)):
            _move(self._folder / path, self._aside / path)
            with suppress(OSError):
                for above in Path(path).parents[:-1]:
                    (self._folder / above).rmdir()

    def _write_note(self) -> None:
        files, parts = tuple(self._known_files.values()), tuple(self._known_parts.values())
        with replacing(self._work / MANIFEST_FILE) as file:
            file.write(encode_manifest(Manifest(self._format, {}, sum(one.bytes for one in files), files, parts)))


@contextmanager
def updated_folder(path: PathLike, format: str) -> Iterator[FolderUpdate]:
    """`path` must be new or empty, or hold only what an earlier run wrote in that format."""
    folder = Path(name := path_text(path))
    try:
        yield FolderUpdate(folder, _earlier(folder, format))
    except OSError as error:
        raise ArtifactError(f"cannot write {name}: {error.strerror}") from error


def _earlier(folder: Path, format: str) -> Manifest:
    marked = next((one for one in (folder, folder / UNFINISHED) if os.path.lexists(one / MANIFEST_FILE)), None)
    earlier = read_manifest(marked) if marked else Manifest(format, {}, 0, (), ())
    refusal = f"{folder} must be new or empty, or hold only an earlier run's files, but it"
    if earlier.format != format:
        raise ArtifactError(f"{refusal} is a {earlier.format}")
    if os.path.lexists(folder) and not folder.is_dir():
        raise ArtifactError(f"{refusal} is a file")
    for stranger in unlisted_files(folder, earlier) if folder.is_dir() else ():
        if not stranger.startswith(f"{UNFINISHED}/"):
            raise ArtifactError(f"{refusal} holds {stranger!r}")
    return earlier


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
