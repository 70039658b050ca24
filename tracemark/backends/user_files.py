"""The files and folders of a user's own that go into a bundle."""

import os
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tracemark.errors import ArtifactError, UsageError
from tracemark.formats.files import PathLike, path_text
from tracemark.formats.folder_writer import FolderWriter
from tracemark.formats.listed_paths import folded, is_litter, path_fault, portable_stems


@dataclass(frozen=True, slots=True)
class UserFile:
    """One role's file or folder."""

    role: str
    name: str
    sources: Mapping[str, Path]
    """By path in the bundle, which starts with `name`."""
    nbytes: int

    def copy_into(self, writer: FolderWriter) -> str:
        """At the top under its own name, or in a folder named after the role if that is taken. Returns where."""
        prefix = portable_stems([self.role])[self.role] if writer.is_taken(self.name) else ""
        while prefix and writer.is_taken(prefix):
            prefix += "_"
        for path, source in self.sources.items():
            writer.copy(f"{prefix}/{path}".lstrip("/"), self.role, source)
        return f"{prefix}/{self.name}".lstrip("/")


def find_user_files(files: Mapping[str, PathLike], bundle: PathLike, reserved: Collection[str]) -> list[UserFile]:
    """In order of role. Whatever would stop the copying is reported now, before anything is written."""
    if not isinstance(files, Mapping):
        raise UsageError(f"files takes paths by role, such as {{'tokenizer': path}}, not a {type(files).__name__}")
    for role in files:
        if not isinstance(role, str) or not role:
            raise UsageError(f"a role must be a string that is not empty, not {role!r}")
        if role in reserved:
            raise UsageError(f"the role {role!r} is one of the bundle's own ({', '.join(reserved)}); choose another")
    return [_find(role, path_text(files[role]), Path(os.path.realpath(path_text(bundle)))) for role in sorted(files)]


def _find(role: str, given: str, bundle: Path) -> UserFile:
    # The name is the one given, not that of a link's target, which in a cache is only a digest.
    name, refusal = os.path.basename(os.path.abspath(given)), f"cannot bundle the role {role!r}"
    try:
        os.stat(given)  # Path would take an empty string for the working directory.
        sources = dict(_walk(name, Path(given), bundle, ()))
        nbytes = sum(source.stat().st_size for source in sources.values())
    except OSError as error:
        raise ArtifactError(f"{refusal}: cannot read {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise ArtifactError(f"{refusal}: {error}") from error
    if not sources:
        raise ArtifactError(f"{refusal}: {given} holds no files")
    return UserFile(role, name, sources, nbytes)


def _walk(path: str, source: Path, bundle: Path, above: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    """Follows links. Raises ValueError for what a bundle cannot hold."""
    mode = source.stat().st_mode
    if stat.S_ISREG(mode):
        if fault := path_fault(path):
            raise ValueError(f"the path {path!r} {fault}")
        yield path, source
        return
    if not stat.S_ISDIR(mode):
        raise ValueError(f"{source} is neither a regular file nor a folder")
    if (real := source.resolve()) in above:
        raise ValueError(f"{source} is a link back to a folder that holds it")
    if bundle.is_relative_to(real):
        raise ValueError(f"the bundle would be written inside {source}")
    seen: dict[str, Path] = {}
    for child in sorted(source.iterdir(), key=lambda one: one.name):
        if not is_litter(inner := f"{path}/{child.name}", child.is_dir()):
            if (twin := seen.setdefault(folded(child.name), child)) is not child:
                raise ValueError(f"{twin} and {child} would be one file on macOS or Windows")
            yield from _walk(inner, child, bundle, (*above, real))
