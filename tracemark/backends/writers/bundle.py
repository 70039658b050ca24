"""Writes a build as a bundle: a folder with ONNX parts, the user's own files and a manifest."""

import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tracemark.backends.build import Build, Part, Weight
from tracemark.backends.writers.onnx import DataFile, with_records
from tracemark.errors import ArtifactError, UsageError, warn
from tracemark.formats.bundle.folder_switch import can_switch, finish_or_undo_switch, switch_files
from tracemark.formats.bundle.folder_writer import FolderWriter, new_folder
from tracemark.formats.bundle.manifest import (
    DIGEST_FILE,
    MANIFEST_FILE,
    ONNX,
    ONNX_DATA,
    ListedPart,
    ListedState,
    read_manifest,
)
from tracemark.formats.bundle.reader import BUNDLE
from tracemark.support.files import PathLike, path_text, writing
from tracemark.support.listed_paths import folded, is_litter, path_fault, portable_stems
from tracemark.support.staging import Approval, staging_for
from tracemark.support.threads import background_writer

_MOST_LISTED = 10

_INITIAL_STATE, _PRECISION_PLAN = "initial_state", "precision_plan"
_OWN_ROLES = (ONNX, ONNX_DATA, _INITIAL_STATE, _PRECISION_PLAN)


def write_bundle(
    build: Build,
    folder: PathLike,
    files: Mapping[str, PathLike],
    size_limit: int | None,
    *,
    screened: bool = False,
    approve: Approval | None = None,
) -> None:
    """Write the bundle. `size_limit` bounds the manifest's `total_bytes`.

    `files` are a user's, to be `screened` for hidden files and stray links, or the `user_files` of another bundle.
    """
    if size_limit is not None and (isinstance(size_limit, bool) or not isinstance(size_limit, int) or size_limit < 0):
        raise UsageError(f"size_limit must be a number of bytes, as an int, not {size_limit!r}")
    user_files = find_user_files(files, folder, _OWN_ROLES, screened)
    weights = {weight for part in build.parts.values() for weight in part.weights.values()}
    _check_size(folder, sum(one.nbytes for one in weights) + sum(one.nbytes for one in user_files), size_limit)
    with new_folder(folder, approve) as writer:
        parts, states = tuple(write_onnx_parts(writer, build)), tuple(write_states(writer, build))
        plan = write_precision_plan(writer, build)
        places = {one.role: one.copy_into(writer) for one in user_files}
        _check_size(folder, writer.total_bytes, size_limit)
        writer.finish(
            BUNDLE,
            ("torch", "onnx"),
            parts=parts,
            entry_points=build.routes,
            states=states,
            precision_plan=plan,
            user_files=places,
        )


def update_bundle(build: Build, folder: Path) -> None:
    """Replace the model inside a bundle, in place."""
    # Only listed files that change are touched, since the folder may also hold a repository or be a mount point.
    with writing(folder), staging_for(folder / MANIFEST_FILE) as staging, staging.turn():
        if not can_switch(staging):
            raise ArtifactError(f"{folder} cannot be changed in place without symbolic links; name a new folder")
        finish_or_undo_switch(folder)
        old = read_manifest(folder)
        write_bundle(build, staging.new, {role: folder / path for role, path in old.user_files.items()}, None)
        new, earlier = read_manifest(staging.new), set(old.files)
        # A link into a store is allowed only while the manifest is one too.
        changed = [one.path for one in new.files if one not in earlier or (folder / one.path).is_symlink()]
        removed = sorted({one.path for one in old.files} - {one.path for one in new.files})
        switch_files(staging, {path: staging.new / path for path in (*changed, DIGEST_FILE, MANIFEST_FILE)}, removed)


def tidy_bundle(folder: Path) -> None:
    """Clear away what a killed update left."""
    if os.path.lexists(folder / MANIFEST_FILE):
        with writing(folder), staging_for(folder / MANIFEST_FILE) as staging, staging.turn():
            finish_or_undo_switch(folder)


def write_onnx_parts(writer: FolderWriter, build: Build) -> Iterator[ListedPart]:
    """Write the parts as ONNX files. A weight goes with the first part that has it, so no file outgrows a part."""
    without_plan = replace(build, table=replace(build.table, precision_plan=""))
    homes: dict[Weight, DataFile] = {}
    for name, stem in portable_stems(build.parts).items():
        part = with_records(without_plan, name)
        with ExitStack() as stack:
            if new := [weight for weight in part.weights.values() if weight not in homes]:
                location = f"{stem}.onnx.data"
                file = stack.enter_context(writer.create(location, ONNX_DATA))
                data = DataFile(stack.enter_context(background_writer(file, sum(one.nbytes for one in new))), location)
                homes.update(dict.fromkeys(new, data))
            proto = part.with_weights_at(lambda tensor, weight: homes[weight].place(tensor, weight))
        path = writer.write(f"{stem}.onnx", ONNX, proto.SerializeToString())
        yield ListedPart(name, {ONNX: path}, part.signature, _requirements(part))


def write_states(writer: FolderWriter, build: Build) -> Iterator[ListedState]:
    stems = portable_stems(state.spec.name for state in build.states)
    for state in build.states:
        path = writer.write(f"states/{stems[state.spec.name]}.bin", _INITIAL_STATE, state.initial())
        yield ListedState(state.spec, path)


def write_precision_plan(writer: FolderWriter, build: Build) -> str | None:
    plan = build.table.precision_plan
    return writer.write("precision_plan.json", _PRECISION_PLAN, plan.encode()) if plan else None


def _requirements(part: Part) -> dict[str, object]:
    """Return what a runtime must support to load the part."""
    opsets = {one.domain or "ai.onnx": one.version for one in part.proto.opset_import}
    return {"ir_version": part.proto.ir_version, "opsets": opsets}


def _check_size(folder: PathLike, nbytes: int, limit: int | None) -> None:
    if limit is not None and nbytes > limit:
        raise ArtifactError(f"{path_text(folder)} needs at least {nbytes:,} bytes, over the size limit of {limit:,}")


@dataclass(frozen=True, slots=True)
class UserFile:
    """A file or folder of the user's that goes into a bundle under one role, such as "tokenizer"."""

    role: str
    name: str
    sources: Mapping[str, Path]
    """Each file to copy, by its path in the bundle, which starts with `name`."""
    nbytes: int

    def copy_into(self, writer: FolderWriter) -> str:
        """Copy the files and return their path: `name`, inside a folder named after the role if that is taken."""
        prefix = portable_stems([self.role])[self.role] if writer.is_taken(self.name) else ""
        while prefix and writer.is_taken(prefix):
            prefix += "_"
        for path, source in self.sources.items():
            writer.copy(f"{prefix}/{path}".lstrip("/"), self.role, source)
        return f"{prefix}/{self.name}".lstrip("/")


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
    screen = _StrayFilter(map(path_text, files.values()))
    admits, place = screen.admits if screened else lambda child: True, Path(os.path.realpath(path_text(bundle)))
    try:
        return [_find_role(role, path_text(files[role]), place, admits) for role in sorted(files)]
    finally:
        screen.warn()


def _find_role(role: str, given: str, bundle: Path, admits: Callable[[Path], bool]) -> UserFile:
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
    """Yield each file with its path in the bundle, following admitted links. Raise ValueError for an unfit one."""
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


class _StrayFilter:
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
            warn(f"the bundle leaves out {listed}; to ship one, name it under a role of its own")


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _is_cached_blob(link: Path) -> bool:
    """Return whether the link is a file of a Hugging Face snapshot, which points into `blobs` beside `snapshots`."""
    target_folder = Path(os.path.realpath((link.parent / link.readlink()).parent))
    snapshots = (above for above in link.parent.resolve().parents if above.name == "snapshots")
    return not link.is_dir() and any(target_folder == above.with_name("blobs").resolve() for above in snapshots)
