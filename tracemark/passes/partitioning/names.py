"""Checks and changes the names of parts, and of the tensors that pass between them."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tracemark.errors import UsageError
from tracemark.ir import EntryPoint, Module
from tracemark.ir.module import claim_unique_name
from tracemark.signatures.signature import Route, Step


def check_name(name: object) -> None:
    """Refuse a part's name that could not be a file's."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f"a name is made of letters, digits, '_', '-' and '.', unlike {name!r}")


def as_identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Return a "did you mean" to end an error's message with, or "" if no known name is close."""
    close = difflib.get_close_matches(wrong, sorted(set(known)))
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


def public_names(module: Module) -> set[str]:
    """Return the names that callers know: the states, and the inputs and outputs of the entry points."""
    signatures = [route.signature for route in module.routes.values()]
    return {*module.states, *(spec.name for one in signatures for spec in (*one.inputs, *one.outputs))}


def tensor_names(module: Module) -> set[str]:
    passed = {name for route in module.routes.values() for step in route.steps for name in step.outputs}
    parts = module.entry_points.values()
    ends = {name for part in parts for side in (part.input_names, part.output_names) for name in side}
    return public_names(module) | passed | ends


def route_names(route: Route) -> set[str]:
    """Return the names that a route has for its tensors."""
    return {spec.name for spec in route.signature.inputs}.union(*(step.outputs for step in route.steps))


def replace_steps(module: Module, old: EntryPoint, parts: Sequence[EntryPoint]) -> None:
    """Run `parts` wherever a route runs `old`. They know its inputs and outputs by the names that it does.

    Their other tensors pass only between them, and get new names each time that a route runs them again.
    """

    def steps_for(step: Step, taken: set[str]) -> Iterator[Step]:
        outer = dict(zip(old.input_names + old.output_names, step.inputs + step.outputs, strict=True))
        for part in parts:
            outer |= {name: claim_unique_name(name, taken) for name in part.output_names if name not in outer}
            yield Step(part.name, *(tuple(outer[n] for n in side) for side in (part.input_names, part.output_names)))

    for name, route in module.routes.items():
        taken = route_names(route)
        steps = (new for step in route.steps for new in (steps_for(step, taken) if step.part == old.name else [step]))
        module.routes[name] = replace(route, steps=tuple(steps))


def rename_as_asked(module: Module, names: Mapping[str, str]) -> None:
    """Check the user's `names` for parts and for the tensors between them, and apply them."""
    tensors = tensor_names(module)
    inner = tensors - public_names(module)
    for old, new in names.items():
        check_name(new)
        if old not in inner and old not in module.entry_points:
            choices = ", ".join([*module.entry_points, *sorted(inner)])
            raise UsageError(
                f"cannot rename {old!r}, which is no part and no tensor between parts; there are: {choices}"
            )
    for every, renamed in ((set(module.entry_points), set(module.entry_points)), (tensors, inner)):
        after = [names.get(name, name) if name in renamed else name for name in sorted(every)]
        if twice := [name for name in names.values() if after.count(name) > 1]:
            raise UsageError(f"the name {twice[0]!r} is in use already")
    rename(module, names, {old: new for old, new in names.items() if old in inner})


def rename(module: Module, parts: Mapping[str, str], tensors: Mapping[str, str]) -> None:
    def renamed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(tensors.get(name, name) for name in names)

    for part in module.entry_points.values():
        part.name = parts.get(part.name, part.name)
        part.outputs = [replace(one, name=tensors.get(one.name, one.name)) for one in part.outputs]
        for argument in part.graph.arguments:
            argument.name = tensors.get(argument.name, argument.name)
    module.entry_points = {part.name: part for part in module.entry_points.values()}
    for name, route in module.routes.items():
        steps = (Step(parts.get(one.part, one.part), renamed(one.inputs), renamed(one.outputs)) for one in route.steps)
        module.routes[name] = replace(route, steps=tuple(steps))
