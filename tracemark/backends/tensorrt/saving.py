"""Writes a module as engines, with ONNX parts for what TensorRT refuses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from tracemark.backends.build import Build
from tracemark.backends.compile import compile_for
from tracemark.backends.stripping import without_names
from tracemark.backends.targets.attention_rules import ATTENTION_OPSET
from tracemark.backends.targets.kernel_dtypes import BFLOAT16_OPSET
from tracemark.backends.targets.onnx import for_own_runtime, onnx_target
from tracemark.backends.targets.opsets import default_opset
from tracemark.backends.tensorrt.builder import Engine, build_engine
from tracemark.backends.tensorrt.checks import with_check_parts
from tracemark.backends.tensorrt.containers import Compiled, Container
from tracemark.backends.tensorrt.fallback import Placement, Refusals, can_fall_back, unbounded_ops
from tracemark.backends.tensorrt.graphs import check_precision, held_precisions
from tracemark.backends.tensorrt.inner_sizes import data_sizes, part_spans, within_profiles
from tracemark.backends.tensorrt.profiles import Span, check_keys, profile_of, resolve_sizes
from tracemark.backends.tensorrt.settings import Profiles, Settings, checked_profiles, checked_settings
from tracemark.debuginfo.source_files import merged_sources
from tracemark.errors import ConversionError, warn
from tracemark.ir import Module
from tracemark.ir.refusals import refusal_error
from tracemark.ir.types import is_half
from tracemark.passes.heads import with_heads_as_parts
from tracemark.passes.manager import PassManager
from tracemark.passes.partitioning.by_capability import fallback_reasons
from tracemark.passes.partitioning.repeats import MERGE_REPEATS
from tracemark.passes.pipeline import NARROW_FLOAT64
from tracemark.passes.target import Target
from tracemark.runtime.tensorrt.library import RTX, import_tensorrt, version_of

_FIRST_WITH_ATTENTION = {RTX: (1, 7), "tensorrt": (10, 15)}
_MOST_ROUNDS = 16


def write_engines(
    module: Module,
    manager: PassManager,
    container: Container,
    profiles: Profiles | None,
    settings: Settings | None,
    debug: str,
) -> None:
    """Build the module's TensorRT engines and write them.

    Only a build shows all that TensorRT refuses. If it rejects some ops and fallback is allowed, they are moved to ONNX
    Runtime and the build is tried again.
    """
    profiles, settings = _for_heads_too(checked_profiles(profiles), module), checked_settings(settings)
    module = with_heads_as_parts(module)
    target = replace(onnx_target("tensorrt", _opset(module, settings)), checks_sizes=False)
    if settings.narrow_float64:
        manager.run(module := module.clone(), [NARROW_FLOAT64])
    signatures = [route.signature for route in module.all_routes().values()]
    check_keys(profiles, signatures, data_sizes(module))
    sizes = {one.name: resolve_sizes(one, profiles, settings.guess_profiles) for one in signatures}
    save = _Save(manager, target, profiles, sizes, settings, debug, module)
    if len(module.entry_points) > 1 and not module.routes:
        # Partitioning does this too. Unlike graphs, engines cannot share their weights.
        manager.run(module := module.clone(), [MERGE_REPEATS])
    module = within_profiles(module, sizes, profiles)
    refusals, may_fall_back = Refusals(), not settings.strict and can_fall_back(module)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        placed = refusals.place(module, save.target, manager)
        try:
            container(save.compile(Placement.of(with_check_parts(placed, manager))))
            break
        except ConversionError as error:
            if not error.refusals:
                raise
            if not may_fall_back or not rounds_left or not refusals.learn(error.refusals):
                raise refusal_error(error.refusals, module.sources) from None
    _warn_of_fallbacks(module, placed)


def _for_heads_too(profiles: Profiles, module: Module) -> Profiles:
    """Give each head the profiles that are for its base alone, since it runs that one's engines."""
    keys = [(key, *key.partition(":")) for key in profiles]
    bases = [(name, head.base) for name, head in module.heads.items()]
    taken = {
        f"{name}:{rest}": profiles[key]
        for name, base in bases
        for key, entry, _, rest in keys
        if rest and entry == base
    }
    return {**taken, **profiles}


def _opset(module: Module, settings: Settings) -> int:
    library = import_tensorrt(settings.library)
    ops = list(module.walk())
    can_fuse = version_of(library) >= _FIRST_WITH_ATTENTION[library.__name__]
    if can_fuse and any(op.kind == "attention" and is_half(op.result.dtype) for op in ops):
        return ATTENTION_OPSET
    has_bfloat16 = any(result.dtype == torch.bfloat16 for op in ops for result in op.results)
    return BFLOAT16_OPSET if has_bfloat16 else default_opset(module)


@dataclass(frozen=True)
class _Save:
    manager: PassManager
    target: Target
    profiles: Profiles
    sizes: Mapping[str, Mapping[str, Span]]
    settings: Settings
    debug: str
    plain: Module
    """The module before it was bounded by the profiles and split."""

    def compile(self, placement: Placement) -> Compiled:
        spans = part_spans(placement.whole, self.sizes, self.profiles)
        parts = placement.engines.entry_points
        if unbounded := [one for name, part in parts.items() for one in unbounded_ops(part, spans[name])]:
            raise refusal_error(unbounded, self.plain.sources)
        on_cpu = for_own_runtime(onnx_target("standard", default_opset(placement.fallbacks)))
        # Errors are located by the records, so those are made at any debug level.
        debug = "locations" if self.debug == "none" else self.debug
        named = compile_for(placement.engines, self.target, debug, self.manager)
        whole = _joined(placement.whole, named, compile_for(placement.fallbacks, on_cpu, debug, self.manager))
        check_precision(self.settings.precision, held_precisions(whole.parts.values()), "the model")
        build = without_names(whole)[0] if self.debug == "none" else whole
        settings = replace(self.settings, precision=None)

        def engine(name: str) -> Engine:
            part = build.parts[name]
            return build_engine(part, profile_of(part.signature, spans[name]), settings, named.table_of(name))

        return Compiled(build, {name: partial(engine, name) for name in named.parts}, self.plain)


def _joined(whole: Module, engines: Build, fallbacks: Build) -> Build:
    parts = {**engines.parts, **fallbacks.parts}
    records = {one.identifier: one for half in (engines, fallbacks) for one in half.table.records}
    sources = merged_sources([engines.table.sources, fallbacks.table.sources])
    return Build(
        tuple(whole.all_routes().values()),
        {name: parts[name] for name in whole.entry_points},
        engines.states,
        replace(engines.table, records=tuple(records[name] for name in whole.entry_points), sources=sources),
    )


def _warn_of_fallbacks(given: Module, placed: Module) -> None:
    """Warn of the fallbacks that the user did not make."""
    chosen = {one for part in given.entry_points.values() for one in fallback_reasons(part)}
    fallen = [one for part in placed.entry_points.values() for one in fallback_reasons(part) if one not in chosen]
    places = ((one.origin.source_location or f"FX node {one.origin.fx_node}", one) for one in fallen)
    if lines := dict.fromkeys(f"{place} ({one.origin.torch_op}): {one.reason}" for place, one in places):
        warn(f"these ops run on ONNX Runtime, between the engines: {'; '.join(lines)}")
