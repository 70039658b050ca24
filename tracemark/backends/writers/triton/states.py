"""Hands a build's state to Triton, which keeps a copy for each sequence of requests and calls it implicit state.

Such a state belongs to one of Triton's models, which is one part here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tracemark.backends.build import Build
from tracemark.backends.renaming import renamed_part, renamed_record, tensor_names
from tracemark.backends.writers.triton.empty_states import with_empty_start
from tracemark.errors import warn
from tracemark.formats.artifact import State
from tracemark.signatures.signature import Route, Step


@dataclass(frozen=True, slots=True)
class KeptState:
    """A state that Triton keeps, with its positions among the inputs and the outputs of its part."""

    state: State
    part: str
    input: int
    output: int
    from_zeros: bool
    """Whether Triton starts it with zeros, in place of the stored value."""


class _CannotKeep(Exception):
    """The message says why Triton cannot keep a state, as the end of a sentence about that state."""


def with_kept_states(build: Build) -> tuple[Build, list[KeptState]]:
    """Return the build as Triton needs it, and the states that Triton keeps, which are all of them or none."""
    if not (kept := _kept_states(build)):
        return build, []
    for name in dict.fromkeys(one.part for one in kept):
        signature = build.parts[name].signature
        pairs = ((signature.inputs[one.input], signature.outputs[one.output]) for one in kept if one.part == name)
        if growing := {old: new for old, new in pairs if any(isinstance(size, str) for size in old.shape)}:
            build = with_empty_start(build, name, growing)
    kept += (replace(_kept(build, flag), from_zeros=True) for flag in build.states[len(kept) :])
    return _with_paired_names(build, kept), kept


def _kept_states(build: Build) -> list[KeptState]:
    kept = []
    for state in build.states:
        try:
            kept.append(_kept(build, state))
        except _CannotKeep as reason:
            warn(
                f"Triton cannot keep the state {state.spec.name!r}, as {reason}. So each state is an input of the "
                "models, and its next value is an output, which the caller must pass to the next request"
            )
            return []
    return kept


def _with_paired_names(build: Build, kept: Sequence[KeptState]) -> Build:
    """Name each state's output after its input, with one prefix for all.

    Triton pairs a model's states by sorting the names on each side, whatever the configuration says. By their usual
    names, `h_1` comes before `h_10`, but `h_1_updated` comes after `h_10_updated`.
    """
    parts, records = dict(build.parts), {record.identifier: record for record in build.table.records}
    for name in dict.fromkeys(one.part for one in kept):
        inputs, outputs, prefix = parts[name].signature.inputs, parts[name].signature.outputs, "next_"
        while any(tensor.startswith(prefix) for tensor in tensor_names(parts[name])):
            prefix += "_"
        names = {outputs[one.output].name: prefix + inputs[one.input].name for one in kept if one.part == name}
        parts[name] = renamed_part(parts[name], name, names)
        if name in records:
            records[name] = renamed_record(records[name], name, names)
    return replace(build, parts=parts, table=replace(build.table, records=tuple(records.values())))


def _kept(build: Build, state: State) -> KeptState:
    uses = [use for route in build.routes for use in _uses(route, state.spec.name)]
    parts = {step.part for _, step, _ in uses}
    if len(parts) != 1:
        raise _CannotKeep("more than one entry point or part uses it" if parts else "nothing reads it")
    (part,), places = parts, {place for _, _, place in uses}
    runs = [route for route in build.routes for step in route.steps if step.part == part]
    if len(places) > 1 or len(runs) > len({route.signature.name for route, _, _ in uses}):
        raise _CannotKeep(f"the part {part!r} is run more than once")
    ((reads, writes),) = places
    if len(reads) != 1 or len(writes) != 1:
        raise _CannotKeep("it is not both read and written by each call")
    states = {one.spec.name for one in build.states}
    for route, step, _ in uses:
        if states.issuperset(step.inputs):
            raise _CannotKeep(f"{part!r} takes nothing but state")
        if not _is_always_run(route, step, states):
            raise _CannotKeep(f"a request need not ask for any output that {part!r} leads to")
    return KeptState(state, part, reads[0], writes[0], from_zeros=0 in state.spec.shape)


def _uses(route: Route, state: str) -> Iterator[tuple[Route, Step, tuple[tuple[int, ...], tuple[int, ...]]]]:
    """Yield each step that reads or writes the state, with the positions at which it does each."""
    updates = {spec.name for spec in route.signature.outputs if spec.updates == state}
    for step in route.steps:
        reads = tuple(position for position, name in enumerate(step.inputs) if name == state)
        writes = tuple(position for position, name in enumerate(step.outputs) if name in updates)
        if reads or writes:
            yield route, step, (reads, writes)


def _is_always_run(route: Route, step: Step, states: set[str]) -> bool:
    """Return whether every output needs the step. An ensemble skips the steps that a request's outputs do not need."""
    derived = set(step.outputs)
    for later in route.steps:
        if not derived.isdisjoint(later.inputs):
            derived.update(later.outputs)
    outputs = {spec.name for spec in route.signature.outputs if spec.updates not in states}
    return bool(outputs) and outputs <= derived
