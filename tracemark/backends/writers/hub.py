"""Writes a build as a hub folder: ONNX files and settings at paths that other libraries know, and a manifest."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tracemark.backends.build import Build
from tracemark.backends.writers.bundle import write_precision_plan
from tracemark.backends.writers.onnx import DataFile, with_records, write_onnx
from tracemark.formats.bundle.folder_writer import FolderWriter, new_folder
from tracemark.formats.bundle.manifest import HUB, ONNX, ONNX_DATA, ListedPart
from tracemark.formats.onnx.file import without_states
from tracemark.signatures.signature import Route
from tracemark.support.files import PathLike
from tracemark.support.staging import Approval

_SETTINGS = "settings"


def write_hub(
    build: Build,
    folder: PathLike,
    graphs: Mapping[str, str],
    files: Mapping[str, Path | bytes],
    roles: Mapping[str, str],
    *,
    external_data: bool,
    approve: Approval,
) -> None:
    """Write each part at its path in `graphs`, and the `files` by path, of which some have `roles`.

    The folder has no state, since the libraries that read it keep the caches themselves.
    """
    without_plan = replace(build, table=replace(build.table, precision_plan=""))
    with new_folder(folder, approve) as writer:
        for name, path in graphs.items():
            if external_data:
                _write_with_data(writer, without_plan, name, path)
            else:
                with writer.made_at(path, ONNX) as place:
                    write_onnx(without_plan, name, place, external_data=False)
        for path, content in files.items():
            if isinstance(content, bytes):
                writer.write(path, _SETTINGS, content)
            else:
                writer.copy(path, _SETTINGS, content)
        writer.finish(
            HUB,
            ("torch", "onnx", "transformers"),
            parts=tuple(ListedPart(name, {ONNX: path}, build.parts[name].signature) for name, path in graphs.items()),
            entry_points=tuple(Route.whole(without_states(part.signature)) for part in build.parts.values()),
            precision_plan=write_precision_plan(writer, build),
            user_files=dict(roles),
        )


def _write_with_data(writer: FolderWriter, build: Build, name: str, path: str) -> None:
    """Write a graph, and its weights under the one name that Optimum and transformers.js download."""
    with writer.create(data := f"{path}_data", ONNX_DATA) as file:
        proto = with_records(build, name).with_weights_at(DataFile(file, PurePosixPath(data).name).place)
    writer.write(path, ONNX, proto.SerializeToString())
