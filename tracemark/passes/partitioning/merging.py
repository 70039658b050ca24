"""Lets one part stand for others that compute the same thing, and sends their steps to it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tracemark.debuginfo.labels import labels_in_run, run_names, with_run
from tracemark.ir import Dim, EntryPoint, Module, Op, Rewriter, Symbol, Value, dims
from tracemark.ir.module import claim_unique_name
from tracemark.passes.partitioning.matching import Match, Structures
from tracemark.passes.partitioning.names import public_names, rename, route_names
from tracemark.passes.partitioning.sizes import resize_graph
from tracemark.passes.partitioning.tags import Flow
from tracemark.signatures.signature import Route, Step

_SIZE_NAME = re.compile(r"(?<![\w'])\w+(?![\w('])")  # Neither a function's name nor a quoted input's.


@dataclass(frozen=True, slots=True)
class Twin:
    """A part that equals the one which is kept, with the counterpart here of each op, input and size there."""

    part: EntryPoint
    ops: Mapping[Op, Op]
    arguments: dict[Value, Value]
    sizes: Mapping[Symbol, Symbol]

    @staticmethod
    def of(kept: EntryPoint, part: EntryPoint, structures: Structures) -> "Twin | None":
        """Return the part as a twin of `kept`, if it can be proved one. The two may differ in their outputs."""
        match = Match(structures, Flow(kept.graph), Flow(part.graph))
        matched = {*match.ops, *match.ops.values()}
        if not len(match.arguments) == len(kept.graph.arguments) == len(part.graph.arguments):
            return None
        if any(op not in matched and op.kind not in ("constant", "size") for one in (kept, part) for op in one.graph):
            return None
        return Twin(part, match.ops, match.arguments, match.sizes)

    def conditions(self) -> set[str]:
        """Return the part's conditions, with the names that the kept part has for the sizes."""
        names = {theirs.name: ours.name for ours, theirs in self.sizes.items()}
        return {
            _SIZE_NAME.sub(lambda word: names.get(word[0], word[0]), one.expression) for one in self.part.conditions
        }


def merge_parts(module: Module, rewriter: Rewriter, kept: EntryPoint, twins: Sequence[Twin]) -> None:
    """Let `kept` stand for its twins too. It gains their origins, and the outputs that only they had."""
    _agree_on_sizes(kept, twins)
    labels = dict(_merged_labels(module, kept, twins))
    for twin in twins:
        for op in reversed(list(kept.graph.walk())):
            if other := twin.ops.get(op):
                rewriter.merge(other, op)
        _take_over_steps(module, kept, twin)
    for value, held in labels.items():
        value.holds = held


def _agree_on_sizes(kept: EntryPoint, twins: Sequence[Twin]) -> None:
    """Widen the kept part to take all that any did. Each route still refuses what its export did not cover."""
    widest = {size: size for twin in twins for size in twin.sizes}
    for twin in twins:
        for size, other in twin.sizes.items():
            ours = widest[size]
            widest[size] = replace(ours, lower=min(ours.lower, other.lower), upper=max(ours.upper, other.upper))
            if other.name not in twin.part.carried_sizes:
                kept.carried_sizes -= {size.name}
        theirs = twin.conditions()
        kept.conditions = [condition for condition in kept.conditions if condition.expression in theirs]
    values: dict[Symbol, Dim] = {size: wider.dim for size, wider in widest.items()}
    resize_graph(kept.graph, partial(dims.substitute, values=values))
    for twin in twins:
        resize_graph(twin.part.graph, partial(dims.substitute, values={b: values[a] for a, b in twin.sizes.items()}))


def _merged_labels(module: Module, kept: EntryPoint, twins: Sequence[Twin]) -> Iterator[tuple[Value, list[str]]]:
    """Yield the labels that each value is to hold. One that is not true of every run says which run it is for."""
    sides = {kept.name: {op: op for op in kept.graph.walk()}} | {twin.part.name: twin.ops for twin in twins}
    runs: list[tuple[str, str, str]] = []
    for name, route in module.routes.items():
        parts = [step.part for step in route.steps if step.part in sides]
        runs += zip(parts, run_names(name, parts), run_names(name, [kept.name] * len(parts)), strict=True)
    for op in kept.graph.walk():
        for index, value in enumerate(op.results):
            held = {
                new: labels_in_run(sides[part][op].results[index].holds if op in sides[part] else (), old)
                for part, old, new in runs
            }
            always = [label for label in value.holds if all(label in labels for labels in held.values())]
            yield value, always + [with_run(one, run) for run, own in held.items() for one in own if one not in always]


def _take_over_steps(module: Module, kept: EntryPoint, twin: Twin) -> None:
    part = twin.part
    inputs = [part.graph.arguments.index(twin.arguments[argument]) for argument in kept.graph.arguments]
    outputs = _join_outputs(kept, twin)
    del module.entry_points[part.name]
    for name, route in module.routes.items():
        module.routes[name] = _rerouted(route, kept, part.name, inputs, outputs)
    # A route may as well call a result what the part does, unless it has that name for something else.
    public, scopes = public_names(module), [route_names(route) for route in module.routes.values()]
    scopes += [{*one.input_names, *one.output_names} for one in module.entry_points.values()]
    alike = ((part.outputs[theirs].name, kept.outputs[ours].name) for ours, theirs in outputs.items())
    free = (pair for pair in alike if public.isdisjoint(pair) and not any(set(pair) <= scope for scope in scopes))
    rename(module, {}, dict(free))


def _join_outputs(kept: EntryPoint, twin: Twin) -> dict[int, int]:
    """Give `kept` the outputs of `twin`, and return for each of those its index in `twin`, by its index in `kept`."""
    part, arguments = twin.part, {theirs: ours for ours, theirs in twin.arguments.items()}
    results, kept.outputs = list(kept.graph.results), list(kept.outputs)
    taken = {*kept.input_names, *kept.output_names}
    slots: dict[int, int] = {}
    for index, (output, value) in enumerate(zip(part.outputs, part.graph.results, strict=True)):
        if value.op is None:
            value = arguments[value]
        elif value.op.graph is part.graph:
            kept.graph.insert(unmatched := value.op.clone({}))
            value, unmatched.result.holds = unmatched.result, []
        slot = next((slot for slot, result in enumerate(results) if result is value and slot not in slots), None)
        if slot is None:
            slot = len(results)
            results.append(value)
            kept.outputs.append(replace(output, name=claim_unique_name(output.name, taken), updates=None))
        slots[slot] = index
    kept.graph.set_results(results)
    part.graph.set_results(())
    return slots


def _rerouted(route: Route, kept: EntryPoint, twin: str, inputs: list[int], outputs: Mapping[int, int]) -> Route:
    taken = route_names(route)

    def rerouted(step: Step) -> Step:
        if step.part == twin:
            given = tuple(step.inputs[index] for index in inputs)
            named = {slot: step.outputs[index] for slot, index in outputs.items()}
        elif step.part == kept.name:
            given, named = step.inputs, dict(enumerate(step.outputs))
        else:
            return step
        names = (named.get(slot) or claim_unique_name(name, taken) for slot, name in enumerate(kept.output_names))
        return Step(kept.name, given, tuple(names))

    return replace(route, steps=tuple(map(rerouted, route.steps)))
