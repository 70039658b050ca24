"""Reads the profiles that a user gives, by input or by size, as spans of named sizes."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from tracemark.backends.tensorrt.settings import Profiles
from tracemark.backends.tensorrt.spans import Span, axis_span, names_in, solve
from tracemark.errors import UsageError
from tracemark.signatures.signature import Signature, TensorSpec


def check_keys(profiles: Profiles, signatures: Sequence[Signature], others: Sequence[str] = ()) -> None:
    """Each key must name an input or a size of some entry point, or be among the `others`."""
    names = [(one.name, size.name) for one in signatures for size in one.sizes]
    names += [(one.name, spec.name) for one in signatures for spec in one.inputs]
    known = {*others, *(name for _, name in names), *(f"{entry}:{name}" for entry, name in names)}
    if unknown := [key for key in profiles if key not in known]:
        choices = ", ".join(dict.fromkeys([*(name for _, name in names), *others]))
        raise UsageError(f"the profile {unknown[0]!r} names neither an input nor a size; choose from: {choices}")


def hint_for(profiles: Profiles, entry: str, name: str) -> Any:
    return profiles.get(f"{entry}:{name}", profiles.get(name))


def hinted_sizes(signature: Signature, profiles: Profiles) -> dict[str, Span]:
    ranges = {size.name: size for size in signature.sizes}
    spans: dict[str, Span] = {}
    sources: dict[str, str] = {}
    # Plain sizes first, so that "past + new" can be checked against its terms, or give the one that is missing.
    for source, axis, span in sorted(_claims(signature, profiles), key=lambda claim: claim[1] not in ranges):
        names = {axis} if axis in ranges else names_in(axis)
        if len(unknown := [str(name) for name in names if name not in spans]) == 1:
            if not (solution := solve(str(axis), span, unknown[0], spans)):
                raise UsageError(f"{source} is {tuple(span)}, but sizes of the form {axis} are expected")
            spans[unknown[0]], sources[unknown[0]] = solution, source
        elif not unknown and span != (implied := axis_span(axis, spans)):
            others = " and ".join(sorted({sources[str(name)] for name in names}))
            why = f"{others} makes {axis} {tuple(implied)}" if others else f"{signature.name} has it fixed at {axis}"
            raise UsageError(f"{source} is {tuple(span)}, but {why}")
    for name, span in spans.items():
        if span.min not in ranges[name] or span.max not in ranges[name] or not span.min <= span.opt <= span.max:
            allowed = f"{signature.name} was exported for {name} {ranges[name]}"
            raise UsageError(f"{sources[name]} makes {name} {tuple(span)}, but {allowed}")
    return spans


def as_span(source: str, given: Any) -> Span:
    if not _is_numbers(given) or len(given) != len(Span._fields):
        raise UsageError(f"{source} must be three whole numbers, (min, opt, max), not {given!r}")
    if not -(2**63) <= given[0] <= given[1] <= given[2] < 2**63:
        raise UsageError(f"{source} must have min <= opt <= max, unlike {tuple(given)}")
    return Span(*map(int, given))


def _is_numbers(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(one, Integral) for one in given)


def _claims(signature: Signature, profiles: Profiles) -> Iterator[tuple[str, int | str, Span]]:
    """What the profiles say: where they say it, the axis or size, and its span."""
    values = {size.input: size.name for size in signature.sizes if size.input}
    inputs = {spec.name: spec for spec in signature.inputs}
    for name in dict.fromkeys([*(size.name for size in signature.sizes), *inputs]):
        if (given := hint_for(profiles, signature.name, name)) is None:
            continue
        is_size = any(size.name == name for size in signature.sizes) and (name not in inputs or _is_numbers(given))
        if is_size or name in values:
            yield f"the profile of {name}", values.get(name, name), as_span(f"the profile of {name}", given)
        else:
            yield from _axis_claims(inputs[name], given)


def _axis_claims(spec: TensorSpec, shapes: Any) -> Iterator[tuple[str, int | str, Span]]:
    if len(spec.shape) == 1 and _is_numbers(shapes):
        shapes = [[size] for size in shapes]
    are_three = isinstance(shapes, list | tuple) and len(shapes) == len(Span._fields)
    if not are_three or not all(_is_numbers(shape) and len(shape) == len(spec.shape) for shape in shapes):
        raise UsageError(f"the profile of {spec} must be three shapes of that rank, (min, opt, max), not {shapes!r}")
    for index, (axis, *numbers) in enumerate(zip(spec.shape, *shapes, strict=True)):
        source = f"axis {index} in the profile of {spec.name}"
        yield source, axis, as_span(source, numbers)
