"""Writes a build as a bundle: a folder with ONNX parts, the user's own files and a manifest."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tracemark.backends.build import Build, Part, Weight
from tracemark.backends.writers.onnx import DataFile, with_records, write_onnx
from tracemark.backends.writers.user_files import find_user_files
from tracemark.errors import ArtifactError, UsageError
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
from tracemark.support.listed_paths import portable_stems
from tracemark.support.staging import Approval, staging_for
from tracemark.support.threads import background_writer

INITIAL_STATE, _PRECISION_PLAN = "initial_state", "precision_plan"
_OWN_ROLES = (ONNX, ONNX_DATA, INITIAL_STATE, _PRECISION_PLAN)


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
    homes: dict[Weight, DataFile] = {}
    for name, stem in portable_stems(build.parts).items():
        part = with_records(_without_plan(build), name)
        with ExitStack() as stack:
            if new := [weight for weight in part.weights.values() if weight not in homes]:
                location = f"{stem}.onnx.data"
                file = stack.enter_context(writer.create(location, ONNX_DATA))
                data = DataFile(stack.enter_context(background_writer(file, sum(one.nbytes for one in new))), location)
                homes.update(dict.fromkeys(new, data))
            proto = part.with_weights_at(lambda tensor, weight: homes[weight].place(tensor, weight))
        path = writer.write(f"{stem}.onnx", ONNX, proto.SerializeToString())
        yield ListedPart(name, {ONNX: path}, part.signature, _requirements(part))


def write_graph(writer: FolderWriter, build: Build, name: str, path: str, *, external_data: bool) -> None:
    """Write one part so that it stands alone. External data has the one name that Optimum and transformers.js fetch."""
    if external_data:
        with writer.create(data := f"{path}_data", ONNX_DATA) as file:
            part = with_records(_without_plan(build), name)
            proto = part.with_weights_at(DataFile(file, PurePosixPath(data).name).place)
        writer.write(path, ONNX, proto.SerializeToString())
    else:
        with writer.made_at(path, ONNX) as place:
            write_onnx(_without_plan(build), name, place, external_data=False)


def write_states(writer: FolderWriter, build: Build) -> Iterator[ListedState]:
    stems = portable_stems(state.spec.name for state in build.states)
    for state in build.states:
        path = writer.write(f"states/{stems[state.spec.name]}.bin", INITIAL_STATE, state.initial())
        yield ListedState(state.spec, path)


def write_precision_plan(writer: FolderWriter, build: Build) -> str | None:
    plan = build.table.precision_plan
    return writer.write("precision_plan.json", _PRECISION_PLAN, plan.encode()) if plan else None


def _without_plan(build: Build) -> Build:
    """Return the build without its precision plan, which a folder holds once, in a file of its own."""
    return replace(build, table=replace(build.table, precision_plan=""))


def _requirements(part: Part) -> dict[str, object]:
    """Return what a runtime must support to load the part."""
    opsets = {one.domain or "ai.onnx": one.version for one in part.proto.opset_import}
    return {"ir_version": part.proto.ir_version, "opsets": opsets}


def _check_size(folder: PathLike, nbytes: int, limit: int | None) -> None:
    if limit is not None and nbytes > limit:
        raise ArtifactError(f"{path_text(folder)} needs at least {nbytes:,} bytes, over the size limit of {limit:,}")
