"""Makes one part of two that compute the same thing."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tracemark.ir import Dim, EntryPoint, Module, Rewriter, Symbol, dims
from tracemark.ir.naming import unique
from tracemark.passes.partitioning.flow import Flow
from tracemark.passes.partitioning.matching import Match, Structures
from tracemark.passes.partitioning.names import public_names, rename
from tracemark.passes.partitioning.sizes import resize_graph
from tracemark.signatures.signature import Route, Step


def merge_parts(module: Module, rewriter: Rewriter, kept: EntryPoint, twin: EntryPoint) -> bool:
    """Let `kept` stand for both, if that can be proved right. It gains the outputs that only `twin` had."""
    match = Match(Structures([kept.graph, twin.graph], module.states), Flow(kept.graph), Flow(twin.graph))
    matched = {*match.ops, *match.ops.values()}
    if not len(match.arguments) == len(kept.graph.arguments) == len(twin.graph.arguments):
        return False
    if any(op not in matched and op.kind not in ("constant", "size") for one in (kept, twin) for op in one.graph):
        return False
    _agree_on_sizes(kept, twin, match.sizes)
    for op in reversed(list(kept.graph.walk())):
        if other := match.ops.get(op):
            # A value is the result of an FX node only if it is so in both exports.
            holds = [[n for n in a.holds if n in b.holds] for a, b in zip(op.results, other.results, strict=True)]
            rewriter.merge(other, op)
            for result, held in zip(op.results, holds, strict=True):
                result.holds = held
    inputs = [twin.graph.arguments.index(match.arguments[argument]) for argument in kept.graph.arguments]
    outputs = _join_outputs(kept, twin)
    del module.entry_points[twin.name]
    for name, route in module.routes.items():
        module.routes[name] = _rerouted(route, kept, twin.name, inputs, outputs)
    public = public_names(module)
    alike = {twin.outputs[theirs].name: kept.outputs[ours].name for ours, theirs in outputs.items()}
    rename(module, {}, {old: new for old, new in alike.items() if not {old, new} & public})
    return True


def _agree_on_sizes(kept: EntryPoint, twin: EntryPoint, pairs: Mapping[Symbol, Symbol]) -> None:
    """The part must take all that either did. Each route still refuses what its own export did not cover."""
    ours: dict[Symbol, Dim] = {
        a: replace(a, lower=min(a.lower, b.lower), upper=max(a.upper, b.upper)).dim for a, b in pairs.items()
    }
    resize_graph(kept.graph, partial(dims.substitute, values=ours))
    resize_graph(twin.graph, partial(dims.substitute, values={b: ours[a] for a, b in pairs.items()}))
    names = {b.name: a.name for a, b in pairs.items()}
    theirs = {re.sub(r"\w+", lambda word: names.get(word[0], word[0]), one.expression) for one in twin.conditions}
    kept.conditions = [condition for condition in kept.conditions if condition.expression in theirs]


def _join_outputs(kept: EntryPoint, twin: EntryPoint) -> dict[int, int]:
    """For each output of `kept` that stands for one of `twin`, the index of that one."""
    results, kept.outputs = list(kept.graph.results), list(kept.outputs)
    taken = {*kept.input_names, *kept.output_names}
    slots: dict[int, int] = {}
    for index, (output, value) in enumerate(zip(twin.outputs, twin.graph.results, strict=True)):
        if value.op and value.op.graph is twin.graph:
            kept.graph.insert(size := value.op.clone({}))
            value = size.result
        slot = next((slot for slot, result in enumerate(results) if result is value and slot not in slots), None)
        if slot is None:
            slot = len(results)
            results.append(value)
            kept.outputs.append(replace(output, name=unique(output.name, taken), updates=None))
        slots[slot] = index
    kept.graph.set_results(results)
    twin.graph.set_results(())
    return slots


def _rerouted(route: Route, kept: EntryPoint, twin: str, inputs: list[int], outputs: Mapping[int, int]) -> Route:
    taken = {spec.name for spec in route.signature.inputs}.union(*(step.outputs for step in route.steps))

    def rerouted(step: Step) -> Step:
        if step.part == twin:
            given = tuple(step.inputs[index] for index in inputs)
            named = {slot: step.outputs[index] for slot, index in outputs.items()}
        elif step.part == kept.name:
            given, named = step.inputs, dict(enumerate(step.outputs))
        else:
            return step
        names = (named.get(slot) or unique(name, taken) for slot, name in enumerate(kept.output_names))
        return Step(kept.name, given, tuple(names))

    return replace(route, steps=tuple(map(rerouted, route.steps)))
