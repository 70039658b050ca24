"""Finds the files that are saved with a model, such as its tokenizer, without what a folder holds by accident."""

import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tracemark.errors import ArtifactError, UsageError, warn
from tracemark.formats.artifact import PackedFile
from tracemark.formats.bundle.folder_writer import FolderWriter
from tracemark.support.files import PathLike, path_text, reading
from tracemark.support.limits import LARGEST_PACKED_FILES, MIB
from tracemark.support.listed_paths import folded, is_litter, path_fault, portable_stems

_MOST_LISTED = 10


@dataclass(frozen=True, slots=True)
class UserFile:
    """A file or folder of the user's that is saved with a model under one role, such as "tokenizer"."""

    role: str
    name: str
    sources: Mapping[str, Path]
    """Each file to copy, by its path among the saved files, which starts with `name`."""
    nbytes: int

    def copy_into(self, writer: FolderWriter) -> str:
        """Copy the files and return their path: `name`, inside a folder named after the role if that is taken."""
        prefix = portable_stems([self.role])[self.role] if writer.is_taken(self.name) else ""
        while prefix and writer.is_taken(prefix):
            prefix += "_"
        for path, source in self.sources.items():
            writer.copy(f"{prefix}/{path}".lstrip("/"), self.role, source)
        return f"{prefix}/{self.name}".lstrip("/")


def packed_files(files: Mapping[str, PathLike], asset: PathLike) -> tuple[PackedFile, ...]:
    """Read the files that are to go inside an asset."""
    found = find_user_files(files, asset, (), screened=True)
    if (nbytes := sum(one.nbytes for one in found)) > LARGEST_PACKED_FILES:
        limit = f"an asset holds at most {LARGEST_PACKED_FILES // MIB} MiB of them"
        raise UsageError(f"the files have {nbytes:,} bytes, and {limit}; save a bundle instead")
    packed = []
    for one in found:
        for path, source in one.sources.items():
            with reading(source) as file:
                packed.append(PackedFile(one.role, path, partial(bytes, file.read())))
    return tuple(packed)


def find_user_files(
    files: Mapping[str, PathLike], output: PathLike, reserved: Collection[str], screened: bool = False
) -> list[UserFile]:
    """Find each role's files, in order of role. Whatever would stop the copying is reported before any is written.

    Folders that a user gives are `screened`. Those of another bundle are not, since it lists all that they hold.
    """
    for role in files:
        if not isinstance(role, str) or not role:
            raise UsageError(f"a role must be a string that is not empty, not {role!r}")
        if role in reserved:
            raise UsageError(f"the role {role!r} is one of the bundle's own ({', '.join(reserved)}); choose another")
    screen = _StrayFilter(map(path_text, files.values()))
    admits, place = screen.admits if screened else lambda child: True, Path(os.path.realpath(path_text(output)))
    try:
        return [_find_role(role, path_text(files[role]), place, admits) for role in sorted(files)]
    finally:
        screen.warn()


def _find_role(role: str, given: str, output: Path, admits: Callable[[Path], bool]) -> UserFile:
    # The name is the one given, not that of a link's target, which in a cache is only a digest.
    name, refusal = os.path.basename(os.path.abspath(given)), f"cannot save the role {role!r}"
    try:
        os.stat(given)  # Path would take an empty string for the working directory.
        sources = dict(_walk(name, Path(given), output, (), admits))
        nbytes = sum(source.stat().st_size for source in sources.values())
    except OSError as error:
        raise ArtifactError(f"{refusal}: cannot read {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise ArtifactError(f"{refusal}: {error}") from error
    if not sources:
        raise ArtifactError(f"{refusal}: {given} holds no files")
    return UserFile(role, name, sources, nbytes)


def _walk(
    path: str, source: Path, output: Path, above: tuple[Path, ...], admits: Callable[[Path], bool]
) -> Iterator[tuple[str, Path]]:
    """Yield each file with its path once it is saved, following admitted links. Raise ValueError for an unfit one."""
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
    if output.is_relative_to(real):
        raise ValueError(f"the model would be written inside {source}")
    seen: dict[str, Path] = {}
    for child in sorted(source.iterdir(), key=lambda one: one.name):
        if not is_litter(inner := f"{path}/{child.name}", child.is_dir()) and admits(child):
            if (twin := seen.setdefault(folded(child.name), child)) is not child:
                raise ValueError(f"{twin} and {child} would be one file on macOS or Windows")
            yield from _walk(inner, child, output, (*above, real), admits)


class _StrayFilter:
    """Keeps out of a saved model what a folder holds by accident: hidden files, and links to what nobody named."""

    def __init__(self, named: Iterable[str]) -> None:
        self._named = [Path(os.path.realpath(one)) for one in named]
        self.left_out: list[str] = []

    def admits(self, child: Path) -> bool:
        target = Path(os.path.realpath(child))
        if _is_hidden(child.name) and target not in self._named:
            self.left_out.append(f"{child} (hidden)")
        elif child.is_symlink() and not self._is_named(target) and not _is_cached_blob(child):
            self.left_out.append(f"{child} (a link to {child.readlink()})")
        else:
            return True
        return False

    def _is_named(self, target: Path) -> bool:
        inside = (target.relative_to(root) for root in self._named if target.is_relative_to(root))
        return any(not any(map(_is_hidden, path.parts)) for path in inside)

    def warn(self) -> None:
        if self.left_out:
            more = len(self.left_out) - _MOST_LISTED
            listed = ", ".join(self.left_out[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
            warn(f"the save leaves out {listed}; to ship one, name it under a role of its own")


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _is_cached_blob(link: Path) -> bool:
    """Return whether the link is a file of a Hugging Face snapshot, which points into `blobs` beside `snapshots`."""
    target_folder = Path(os.path.realpath((link.parent / link.readlink()).parent))
    snapshots = (above for above in link.parent.resolve().parents if above.name == "snapshots")
    return not link.is_dir() and any(target_folder == above.with_name("blobs").resolve() for above in snapshots)
