"""Writes a program's engines into one of two containers: a folder, or an asset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tracemark.backends.build import Build
from tracemark.backends.tensorrt.builder import Engine, write_engine
from tracemark.backends.writers.asset import write_asset
from tracemark.backends.writers.bundle import write_onnx_parts, write_precision_plan, write_states
from tracemark.backends.writers.user_files import UserFile
from tracemark.formats.artifact import PackedFile, StoredEngine
from tracemark.formats.bundle.folder_writer import new_folder
from tracemark.formats.bundle.manifest import ENGINES
from tracemark.ir import Module
from tracemark.support.files import PathLike, replaceable
from tracemark.support.listed_paths import portable_stems
from tracemark.support.staging import Approval


@dataclass(frozen=True, slots=True)
class Compiled:
    build: Build
    """The whole program, with every part as an ONNX graph."""
    engines: Mapping[str, Callable[[], Engine]]
    """A function that builds the engine, which TensorRT may refuse, for each part that is to be one."""
    module: Module
    """The program before it was bounded by profiles or split for fallbacks. It has the same interface."""


Container: TypeAlias = Callable[[Compiled], None]
"""A function that writes all of a program, or nothing."""


def write_engine_folder(folder: PathLike, files: Sequence[UserFile], compiled: Compiled) -> None:
    build = compiled.build
    graphs = replace(build, parts={name: part for name, part in build.parts.items() if name not in compiled.engines})
    with new_folder(folder) as writer:
        listed = {
            name: write_engine(
                writer, stem, build.parts[name].signature, compiled.engines[name](), symbols=bool(build.table.records)
            )
            for name, stem in portable_stems(compiled.engines).items()
        }
        listed |= {one.name: one for one in write_onnx_parts(writer, graphs)}
        writer.finish(
            ENGINES,
            ("torch", "onnx"),
            parts=tuple(listed[name] for name in build.parts),
            entry_points=build.routes,
            states=tuple(write_states(writer, build)),
            precision_plan=write_precision_plan(writer, build),
            user_files={one.role: one.copy_into(writer) for one in files},
        )


def write_engine_asset(
    path: PathLike,
    onnx_fallback: Callable[[Module], Build] | None,
    files: tuple[PackedFile, ...],
    approve: Approval,
    compiled: Compiled,
) -> None:
    """Write engines as an asset. Only one with a fallback can be run here, so only that is put to `approve`."""
    # Engines take long to build, so all else that can fail comes first.
    replaceable(path)
    graphs = onnx_fallback(compiled.module) if onnx_fallback else None
    built = {name: build() for name, build in compiled.engines.items()}
    engines = {name: StoredEngine(memoryview(one.plan).toreadonly, one.config) for name, one in built.items()}
    write_asset(replace(compiled.build, files=files), path, engines, graphs, approve if graphs else None)
