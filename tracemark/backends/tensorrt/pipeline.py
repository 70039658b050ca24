"""Builds a folder of ONNX files, ours or anyone's, into a folder of engines. It needs no torch."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Any, Literal

from tracemark.backends.build import Build
from tracemark.backends.tensorrt.builder import Engine, build_engine, build_id_of, write_engine
from tracemark.backends.tensorrt.components import Layout, Source, find_layout, read_source
from tracemark.backends.tensorrt.graphs import check_precision, held_precisions
from tracemark.backends.tensorrt.profiles import (
    Profile,
    Span,
    axis_value,
    check_keys,
    hint_for,
    names_in,
    points_of,
    profile_of,
    resolve_sizes,
)
from tracemark.backends.tensorrt.settings import Profiles, Settings, checked_profiles, checked_settings
from tracemark.backends.writers.bundle import write_precision_plan, write_states
from tracemark.backends.writers.user_files import find_user_files
from tracemark.errors import ConversionError, TracemarkError, UsageError
from tracemark.formats.artifact import TARGET, Artifact
from tracemark.formats.bundle.folder_update import FolderUpdate, updated_folder
from tracemark.formats.bundle.manifest import ENGINE, ENGINES, ListedPart
from tracemark.runtime.tensorrt.library import import_tensorrt
from tracemark.signatures.signature import Route, TensorSpec
from tracemark.support.files import PathLike, path_text
from tracemark.support.listed_paths import portable_stems

_SHORTFALLS = {"failed": "failed", "missing": "had no ONNX input"}


@dataclass(frozen=True, slots=True)
class ComponentResult:
    """The outcome of `build_engines` for one component, which is one ONNX model that is to become an engine."""

    name: str
    """The component's name: its key in the config, its part's name in a bundle, or its file's stem."""
    status: Literal["built", "unchanged", "failed", "missing"]
    """`"unchanged"` if an earlier run's engine was kept, and `"missing"` if no ONNX file was found."""
    onnx: str | None = None
    """The path of the ONNX file that was chosen among the component's files."""
    engine: str | None = None
    """The path of the engine, if there is one."""
    precision: str | None = None
    """The precision that the graph was checked against, if any was stated."""
    precision_source: Literal["metadata", "file name", "default"] | None = None
    """Where that precision was stated. `"default"` means `Settings.precision`."""
    error: str | None = None
    """Why a failed or missing component has no engine."""


class PipelineError(ConversionError):
    """Raised by `build_engines` if a component has no engine. `components` has every `ComponentResult`."""

    def __init__(self, folder: str, components: Sequence[ComponentResult]) -> None:
        groups = {words: [one for one in components if one.status == key] for key, words in _SHORTFALLS.items()}
        counts = (
            f"{len(group)}/{len(components)} {words} ({', '.join(one.name for one in group)})"
            for words, group in groups.items()
            if group
        )
        causes = (indent(f"{one.name}: {one.error}", "  ") for group in groups.values() for one in group)
        super().__init__("\n".join([f"{folder} is incomplete: {', '.join(counts)}", *causes]))
        self.components = tuple(components)
        self._folder = folder

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._folder, self.components)


def build_engines(
    onnx_folder: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    profiles: Profiles | None = None,
    settings: Settings | None = None,
) -> tuple[ComponentResult, ...]:
    """Build a TensorRT engine in the folder `output` for each model in `onnx_folder`, and return the results.

    The models, or components, are those that the JSON file `config` lists. Without one, they are a bundle's parts,
    those in the folder's `engines.json`, or else its ONNX files. `profiles` gives the ranges of dynamic shapes, and
    `settings.precision` is for the components that state none. A rerun builds only what has changed. Every component is
    tried, and then a `PipelineError` names those that failed or had no input.
    """
    profiles, settings = checked_profiles(profiles), checked_settings(settings)
    import_tensorrt(settings.library)
    layout = find_layout(onnx_folder, config)
    if layout.bundle and Path(os.path.realpath(path_text(output))).is_relative_to(os.path.realpath(layout.folder)):
        raise UsageError(f"the engines must go outside the bundle {layout.folder}, which would no longer verify")
    pipeline = _Pipeline(layout, profiles, settings)
    with updated_folder(output, ENGINES) as writer:
        results = tuple(pipeline.build(name, writer, Path(output)) for name in layout.components)
        if any(result.error for result in results):
            writer.abandon()
            raise PipelineError(path_text(output), results)
        pipeline.finish(writer)
    return results


class _Pipeline:
    """One run of `build_engines`. It reads every graph first, to find a misspelt profile before it writes."""

    def __init__(self, layout: Layout, profiles: Profiles, settings: Settings) -> None:
        self._layout, self._profiles, self._settings = layout, profiles, settings
        self._stems = portable_stems(layout.components)
        self._sources: dict[str, Source] = {}
        self._unread: dict[str, ComponentResult] = {}
        self._listed: list[ListedPart] = []
        for name in layout.components:
            self._read(name)
        bundle = layout.bundle
        signatures = [source.part.signature for source in self._sources.values()]
        self._routes = bundle.routes if bundle else tuple(map(Route.whole, signatures))
        # A key that fits nothing may be meant for a component that could not be read.
        if not self._unread:
            check_keys(profiles, [*(route.signature for route in self._routes), *signatures])
        self._wired = _sizes_of_parts(bundle, profiles, settings.guess_profiles) if bundle else {}

    def _read(self, name: str) -> None:
        layout = self._layout
        if (path := layout.chosen_file(name)) is None:
            looked_for = " or ".join(layout.components[name].files)
            self._unread[name] = ComponentResult(name, "missing", error=f"{layout.folder} has no {looked_for}")
            return
        plan = layout.bundle.table.precision_plan if layout.bundle else ""
        try:
            self._sources[name] = read_source(path, name, self._settings.precision, plan)
        except TracemarkError as error:
            self._unread[name] = ComponentResult(name, "failed", str(path), error=str(error))

    def build(self, name: str, writer: FolderUpdate, output: Path) -> ComponentResult:
        if name in self._unread:
            return self._unread[name]
        source, stem = self._sources[name], self._stems[name]
        result = ComponentResult(name, "built", str(source.path), None, source.precision, source.precision_source)
        try:
            settings = replace(self._settings, precision=source.precision)
            check_precision(settings.precision, held_precisions([source.part]), source.path.name)
            profile = self._profile(name)
            listed = writer.earlier_part(name)
            if listed and _is_current(listed, stem, source, profile, settings) and writer.keep(listed):
                result = replace(result, status="unchanged")
            else:
                engine = _engine_for(source, profile, settings)
                listed = write_engine(writer, stem, source.part.signature, engine, symbols=bool(source.table.records))
                writer.publish(listed)
        except TracemarkError as error:
            # A full disk is no fault of the component, and must leave the earlier folder as it is.
            if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            return replace(result, status="failed", error=str(error))
        # The signature has more than goes into the plan, such as the export's ranges.
        self._listed.append(replace(listed, signature=source.part.signature))
        return replace(result, engine=str(output / listed.files[ENGINE]))

    def _profile(self, name: str) -> Profile:
        signature, own = self._sources[name].part.signature, self._layout.components[name].profiles
        if isinstance(sizes := self._wired.get(name), UsageError):
            raise sizes
        if sizes is None:
            check_keys(own, [signature])
            sizes = resolve_sizes(signature, {**own, **self._profiles}, self._settings.guess_profiles)
        return profile_of(signature, sizes)

    def finish(self, writer: FolderUpdate) -> None:
        sections: dict[str, object] = {}
        if bundle := self._layout.bundle:
            carried = Build(bundle.routes, {}, bundle.states, bundle.table)
            sections["states"] = tuple(write_states(writer, carried))
            sections["precision_plan"] = write_precision_plan(writer, carried)
            user_files = find_user_files(bundle.user_files, bundle.path, ())
            sections["user_files"] = {one.role: one.copy_into(writer) for one in user_files}
        writer.finish(ENGINES, ("onnx",), parts=tuple(self._listed), entry_points=self._routes, **sections)


def _engine_for(source: Source, profile: Profile, settings: Settings) -> Engine:
    """Build a component's engine. If TensorRT refuses a file that we wrote for another target, say so."""
    try:
        return build_engine(source.part, profile, settings, source.table)
    except ConversionError as error:
        proto = source.part.proto
        target = next((entry.value for entry in proto.metadata_props if entry.key == TARGET), None)
        if proto.producer_name != "tracemark" or target == "tensorrt":
            raise
        why = f"It was written for the target {target!r}, so" if target else "If it was written for another target,"
        raise ConversionError(f'{error}\n{why} convert the model with target="tensorrt" (--target tensorrt)') from error


def _is_current(earlier: ListedPart, stem: str, source: Source, profile: Profile, settings: Settings) -> bool:
    is_in_place = earlier.files.get(ENGINE) == f"{stem}.{ENGINE}"
    return is_in_place and earlier.config.get("build_id") == build_id_of(source.part, profile, settings, source.table)


def _sizes_of_parts(bundle: Artifact, profiles: Profiles, guess: bool) -> dict[str, dict[str, Span] | UsageError]:
    """Carry the profiles of a bundle's entry points along their steps, and return each part's spans by size."""
    # An entry point whose sizes cannot be found gives its error to each of its parts, and does not stop the others.
    found: dict[str, dict[str, Span]] = {}
    errors: dict[str, UsageError] = {}
    for route in bundle.routes:
        try:
            along = list(_spans_along(bundle, route, profiles, guess))
        except UsageError as error:
            errors |= dict.fromkeys((step.part for step in route.steps), error)
            continue
        for part, sizes in along:
            found[part] = {name: found.get(part, sizes)[name].joined(span) for name, span in sizes.items()}
    return {**found, **errors}


def _spans_along(
    bundle: Artifact, route: Route, profiles: Profiles, guess: bool
) -> Iterator[tuple[str, dict[str, Span]]]:
    known = resolve_sizes(route.signature, profiles, guess)
    shapes = {spec.name: _shapes(spec, known) for spec in route.signature.inputs}
    for step in route.steps:
        signature = bundle.parts[step.part].signature
        # What depends on the data has no span so far, and may have a profile of its own.
        given = {size.name: hint_for(profiles, step.part, size.name) for size in signature.sizes}
        hints: dict[str, Any] = {name: hint for name, hint in given.items() if name not in known}
        # A size that is passed as a number is named after the size, which may be another one each time the part runs.
        passed = dict(zip((own.name for own in signature.inputs), step.inputs, strict=False))
        for size in (size for size in signature.sizes if size.input):
            if span := known.get(passed.get(size.input or "", "")) or known.get(size.name):
                hints[size.name] = span
        hints |= {
            own.name: shapes.get(name) for own, name in zip(signature.inputs, step.inputs, strict=False) if own.shape
        }
        sizes = resolve_sizes(signature, hints, guess)
        known = sizes | known
        shapes |= {name: _shapes(own, sizes) for own, name in zip(signature.outputs, step.outputs, strict=False)}
        yield step.part, sizes


def _shapes(spec: TensorSpec, sizes: Mapping[str, Span]) -> list[list[int]] | None:
    """Return a tensor's least, usual and greatest shape, if the sizes determine them and in that order."""
    if not all(names_in(axis) <= sizes.keys() for axis in spec.shape):
        return None
    shapes = [[axis_value(axis, point) for axis in spec.shape] for point in points_of(sizes)]
    return shapes if all(least <= usual <= most for least, usual, most in zip(*shapes, strict=True)) else None
