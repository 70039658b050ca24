"""Writes a module as a folder of engines."""

from dataclasses import replace

from tracemark.backends.bundle import write_precision_plan, write_states
from tracemark.backends.emission import emit_build
from tracemark.backends.onnx.targets import default_opset, onnx_target
from tracemark.backends.stripping import without_names
from tracemark.backends.tensorrt.builder import build_engine
from tracemark.backends.tensorrt.folder import write_engine
from tracemark.backends.tensorrt.hints import check_keys
from tracemark.backends.tensorrt.precision import check_precision, held_precisions
from tracemark.backends.tensorrt.profiles import profile_of, resolve_sizes
from tracemark.backends.tensorrt.settings import Profiles, Settings
from tracemark.errors import UsageError
from tracemark.formats.engine_folder import ENGINES
from tracemark.formats.files import PathLike
from tracemark.formats.folder_writer import new_folder
from tracemark.formats.listed_paths import portable_stems
from tracemark.ir import Module
from tracemark.passes.manager import Pass, PassManager
from tracemark.passes.narrowing import narrow_float64
from tracemark.passes.pipeline import lowering_passes
from tracemark.runtime.tensorrt_library import import_tensorrt


def write_engines(
    module: Module,
    manager: PassManager,
    folder: PathLike,
    profiles: Profiles | None,
    settings: Settings | None,
    debug: str,
) -> None:
    if not isinstance(settings := Settings() if settings is None else settings, Settings):
        raise UsageError(f"settings must be a tracemark.tensorrt.Settings, not {type(settings).__name__}")
    import_tensorrt(settings.library)
    signatures = [route.signature for route in module.all_routes().values()]
    check_keys(profiles, signatures)
    sizes = {one.name: resolve_sizes(one, profiles, settings.guess_profiles) for one in signatures}
    lowered, opset = module.clone(), default_opset(module)
    target = onnx_target("tensorrt", opset)
    narrowing = [Pass("narrow-float64", narrow_float64)] if settings.narrow_float64 else []
    manager.run(lowered, [*narrowing, *lowering_passes(target)])
    named = emit_build(lowered, opset, "locations" if debug == "none" else debug, target.quirks)
    build = without_names(named)[0] if debug == "none" else named
    check_precision(settings.precision, held_precisions(build.parts.values()), "the model")
    spans = {step.part: sizes[route.signature.name] for route in build.routes for step in route.steps}
    with new_folder(folder) as writer:
        parts = []
        for name, stem in portable_stems(build.parts).items():
            part = build.parts[name]
            profile = profile_of(part.signature, spans[name])
            engine = build_engine(part, profile, replace(settings, precision=None), named.table_of(name))
            parts.append(write_engine(writer, stem, part.signature, engine, debug != "none"))
        writer.finish(
            ENGINES,
            ("torch", "onnx"),
            parts=tuple(parts),
            entry_points=build.routes,
            states=tuple(write_states(writer, build)),
            precision_plan=write_precision_plan(writer, build),
        )
