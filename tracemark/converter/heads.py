"""Converts and checks the entry points that come with a model unasked, without changing its others.

Most are heads, which go on from the outputs of an entry point that has no state.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.export import ExportedProgram

from tracemark.converter.checking.trials import Call, MakeTrials, Trial, Variation
from tracemark.converter.importer.entry_point import Request, import_program
from tracemark.converter.importer.lowering import Lowering
from tracemark.converter.optimization import Precision, optimize
from tracemark.debuginfo.source_files import merged_sources
from tracemark.errors import warn
from tracemark.ir import Module
from tracemark.ir.module import Head
from tracemark.ir.refusals import refusal_error
from tracemark.passes.heads import fitted_to
from tracemark.passes.manager import PassManager
from tracemark.passes.precision.plan import Plan
from tracemark.passes.precision.policy import Policy, are_texts


@dataclass(frozen=True, slots=True)
class HeadSource:
    """A head before its conversion."""

    base: str
    """The entry point that it continues."""
    module: torch.nn.Module
    """The head alone, which returns its outputs by name."""
    program: ExportedProgram
    input_names: Sequence[str]
    """The inputs and outputs of the base that the module takes."""
    export_whole: Callable[[], ExportedProgram]
    """A function that exports the base and the head as one, for `compare`. Its nodes have the names of theirs."""


def add_heads(module: Module, sources: Mapping[str, HeadSource], table: Mapping[object, Lowering]) -> None:
    """Convert the heads of an optimised module. They are small, and compute in their own precision."""
    for name, source in sources.items():
        imported = import_program(Request(source.program, f"{name}_head", source.input_names, None, None), table, {})
        if imported.refusals:
            raise refusal_error(imported.refusals)
        part = fitted_to(module.entry_points[source.base], imported.entry)
        optimize(Module({part.name: part}), {}, None, PassManager())
        module.heads[name] = Head(source.base, part)
        module.sources = merged_sources([module.sources, imported.sources])


def with_samples_for_bases(precision: Precision | None, sources: Mapping[str, HeadSource]) -> Precision | None:
    """Return the precision with each head's samples among those of its base, which takes the same inputs."""
    if not isinstance(precision, Policy) or not isinstance(precision.samples, Mapping):
        return precision
    samples = dict(precision.samples)
    for name, source in sources.items():
        if isinstance(given := samples.get(name), list | tuple):
            del samples[name]
            own = samples.get(source.base, ())
            samples[source.base] = own if own is given else [*own, *given]
    return replace(precision, samples=samples)


def covered_by(precision: Precision | None, names: Collection[str], extras: Collection[str]) -> list[str]:
    """Return the entry points to convert. An extra one needs samples, or a place in the plan, if the others have."""
    covered: Collection[str] = names
    if isinstance(precision, Plan):
        covered = {key.partition("/")[0] for key in precision._contents.decisions}
    elif isinstance(precision, Policy) and precision.samples and not are_texts(precision.samples):
        covered = precision.samples if isinstance(precision.samples, Mapping) else ()
    for name in (left_out := [name for name in extras if name not in covered]):
        warn(f"the entry point {name!r} is left out, since the samples or the plan are only for the others")
    return [name for name in names if name not in left_out]


def with_head_trials(
    make_trials: MakeTrials, sources: Mapping[str, HeadSource], module: Module, variation: Variation
) -> list[Trial]:
    """Make the trials of the module's entry points, and one more for each call of one that a head continues."""
    trials = [trial for trial in make_trials(variation) if trial[0].entrypoint in module.entry_points]
    calls = [call for trial in trials for call in trial]
    for name, source in sources.items():
        for call in (call for call in calls if call.entrypoint == source.base):
            tensors = {**call.inputs, **call.expected}
            with torch.no_grad(), variation.noise:
                trials.append([Call(name, call.inputs, source.module(*(tensors[one] for one in source.input_names)))])
    return trials
