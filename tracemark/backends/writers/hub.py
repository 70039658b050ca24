"""Writes a build as a hub folder: ONNX files and settings at paths that other libraries know, and a manifest."""

from collections.abc import Mapping
from pathlib import Path

from tracemark.backends.build import Build
from tracemark.backends.writers.bundle import write_graph, write_precision_plan
from tracemark.formats.bundle.folder_writer import new_folder
from tracemark.formats.bundle.manifest import HUB, ONNX, ListedPart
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
    with new_folder(folder, approve) as writer:
        for name, path in graphs.items():
            write_graph(writer, build, name, path, external_data=external_data)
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
