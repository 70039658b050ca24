"""The files and folders of a user's own that go into a bundle."""

import os
import stat
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tracemark.errors import ArtifactError, TracemarkWarning, UsageError
from tracemark.formats.bundle.folder_writer import FolderWriter
from tracemark.support.files import PathLike, path_text
from tracemark.support.listed_paths import folded, is_litter, path_fault, portable_stems

_MOST_LISTED = 10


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


class _Screen:
    """Keeps out of a bundle what a folder holds by accident: hidden files, and links to what nobody named."""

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
            message = f"the bundle leaves out {listed}; to ship one, name it under a role of its own"
            warnings.warn(message, TracemarkWarning, stacklevel=6)


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _is_cached_blob(link: Path) -> bool:
    """Whether it is a file of a Hugging Face snapshot, which is a link into the `blobs` beside `snapshots`."""
    target_folder = Path(os.path.realpath((link.parent / link.readlink()).parent))
    snapshots = (above for above in link.parent.resolve().parents if above.name == "snapshots")
    return not link.is_dir() and any(target_folder == above.with_name("blobs").resolve() for above in snapshots)


def find_user_files(
    files: Mapping[str, PathLike], bundle: PathLike, reserved: Collection[str], screened: bool = False
) -> list[UserFile]:
    """Find each role's files, in order of role. Whatever would stop the copying is reported before any is written.

    Folders that a user gives are `screened`. Those of another bundle are not, since it lists all that they hold.
    """
    if not isinstance(files, Mapping):
        raise UsageError(f"files takes paths by role, such as {{'tokenizer': path}}, not a {type(files).__name__}")
    for role in files:
        if not isinstance(role, str) or not role:
            raise UsageError(f"a role must be a string that is not empty, not {role!r}")
        if role in reserved:
            raise UsageError(f"the role {role!r} is one of the bundle's own ({', '.join(reserved)}); choose another")
    screen = _Screen(map(path_text, files.values()))
    admits, place = screen.admits if screened else lambda child: True, Path(os.path.realpath(path_text(bundle)))
    try:
        return [_find(role, path_text(files[role]), place, admits) for role in sorted(files)]
    finally:
        screen.warn()


def _find(role: str, given: str, bundle: Path, admits: Callable[[Path], bool]) -> UserFile:
    # The name is the one given, not that of a link's target, which in a cache is only a digest.
    name, refusal = os.path.basename(os.path.abspath(given)), f"cannot bundle the role {role!r}"
    try:
        os.stat(given)  # Path would take an empty string for the working directory.
        sources = dict(_walk(name, Path(given), bundle, (), admits))
        nbytes = sum(source.stat().st_size for source in sources.values())
    except OSError as error:
        raise ArtifactError(f"{refusal}: cannot read {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise ArtifactError(f"{refusal}: {error}") from error
    if not sources:
        raise ArtifactError(f"{refusal}: {given} holds no files")
    return UserFile(role, name, sources, nbytes)


def _walk(
    path: str, source: Path, bundle: Path, above: tuple[Path, ...], admits: Callable[[Path], bool]
) -> Iterator[tuple[str, Path]]:
    """Follows the links that it admits. Raises ValueError for what a bundle cannot hold."""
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
        if not is_litter(inner := f"{path}/{child.name}", child.is_dir()) and admits(child):
            if (twin := seen.setdefault(folded(child.name), child)) is not child:
                raise ValueError(f"{twin} and {child} would be one file on macOS or Windows")
            yield from _walk(inner, child, bundle, (*above, real), admits)
