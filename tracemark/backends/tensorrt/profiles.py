"""Works out the range of shapes that an engine is built for, from the user's profiles and the export's ranges."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

from tracemark.backends.tensorrt.settings import Profiles, checked_profiles
from tracemark.errors import UsageError, warn
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition, Signature, SizeRange, TensorSpec

LARGEST_SIZE = 2**31 - 2
"""A bound beyond this one is a dtype's, and says nothing of the model."""

_LINEAR_RELATION = re.compile(r"([\w +*-]+) [<>=]= ([\w +*-]+)")
_GUESSED_EXAMPLE = 8
_GUESSED_GROWTH = 4
_LONGEST_SEARCH = 4096


class Span(NamedTuple):
    """The least, the usual and the greatest value of a size."""

    min: int
    opt: int
    max: int

    def joined(self, other: "Span") -> "Span":
        """Return a span that covers both, for a part that several steps run. It keeps this span's `opt`."""
        return Span(min(self.min, other.min), self.opt, max(self.max, other.max))


@dataclass(frozen=True, slots=True)
class Profile:
    """The min, opt and max of each input with a dynamic shape, and of each 0-d input whose value is a size."""

    shapes: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    values: Mapping[str, Span] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {
            "shapes": {name: [list(shape) for shape in shapes] for name, shapes in self.shapes.items()},
            "values": {name: list(values) for name, values in self.values.items()},
        }


def resolve_profile(signature: Signature, profiles: Profiles | None, guess: bool = False) -> Profile:
    """Return the profile of a graph that is not a part of a larger program."""
    profiles = checked_profiles(profiles)
    check_keys(profiles, [signature])
    return profile_of(signature, resolve_sizes(signature, profiles, guess))


def resolve_sizes(signature: Signature, profiles: Profiles, guess: bool) -> dict[str, Span]:
    """Return each named size's span: from the profiles, or else from the export's range and example."""
    hinted = _with_implied_sizes(signature, _hinted_sizes(signature, profiles))
    free = [size for size in signature.sizes if size.name not in hinted]
    unbounded = [size for size in free if size.upper is None or size.upper > LARGEST_SIZE]
    if unbounded and not guess:
        raise UsageError(_unbounded_message(signature, unbounded))
    points = points_of(hinted | {size.name: _default(size, size.name in _growing(signature)) for size in free})
    for end in (points[0], points[2]):
        _move_to_valid(signature.conditions, end, points[1], [size.name for size in free])
    for label, point in zip(Span._fields, points, strict=True):
        if failed := _broken_conditions(signature.conditions, point):
            facts = " and ".join(f"{name} = {point[name]}" for name in sorted(names_in(failed[0].expression)))
            raise UsageError(
                f"the {label} of the profile of {signature.name} has {facts}, "
                f"but {failed[0].expression} is expected, as {failed[0].reason}"
            )
    sizes = {size.name: Span(*(point[size.name] for point in points)) for size in signature.sizes}
    if unbounded:
        guesses = ", ".join(f"{size.name} = {tuple(sizes[size.name])}" for size in unbounded)
        warn(f"guessed (min, opt, max) for {signature.name}: {guesses}")
    return sizes


def profile_of(signature: Signature, sizes: Mapping[str, Span]) -> Profile:
    """Return the shapes that the inputs have with these spans of the named sizes."""

    def ordered(axis: int | str) -> list[int]:
        # An axis such as "10 - n" is least where its size is greatest.
        return sorted(max(value, 0) for value in axis_span(axis, sizes))

    return Profile(
        {
            spec.name: [list(shape) for shape in zip(*map(ordered, spec.shape), strict=True)]
            for spec in signature.inputs
            if any(isinstance(axis, str) for axis in spec.shape)
        },
        {size.input: sizes[size.name] for size in signature.sizes if size.input},
    )


def check_keys(profiles: Profiles, signatures: Sequence[Signature], others: Sequence[str] = ()) -> None:
    """Require that each key names an input or a size of some entry point, or is among the `others`."""
    names = [(one.name, size.name) for one in signatures for size in one.sizes]
    names += [(one.name, spec.name) for one in signatures for spec in one.inputs]
    known = {*others, *(name for _, name in names), *(f"{entry}:{name}" for entry, name in names)}
    if unknown := [key for key in profiles if key not in known]:
        choices = ", ".join(dict.fromkeys([*(name for _, name in names), *others]))
        raise UsageError(f"the profile {unknown[0]!r} names neither an input nor a size; choose from: {choices}")


def hint_for(profiles: Profiles, entry: str, name: str) -> Any:
    """Return what the user's profiles give for an input or a size of one entry point, or None."""
    return profiles.get(f"{entry}:{name}", profiles.get(name))


def as_span(source: str, given: Any) -> Span:
    if not _is_numbers(given) or len(given) != len(Span._fields):
        raise UsageError(f"{source} must be three whole numbers, (min, opt, max), not {given!r}")
    if not -(2**63) <= given[0] <= given[1] <= given[2] < 2**63:
        raise UsageError(f"{source} must have min <= opt <= max, unlike {tuple(given)}")
    return Span(*map(int, given))


def names_in(axis: int | str) -> frozenset[str]:
    return _compiled(axis)[1] if isinstance(axis, str) else frozenset()


def axis_value(axis: int | str, sizes: Mapping[str, int]) -> int:
    return axis if isinstance(axis, int) else sizes[axis] if axis in sizes else int(_compiled(axis)[0](sizes))


def axis_span(axis: int | str, spans: Mapping[str, Span]) -> Span:
    return Span(*(axis_value(axis, point) for point in points_of(spans)))


def points_of(spans: Mapping[str, Span]) -> list[dict[str, int]]:
    """Return three assignments of the sizes: all at their min, all at their opt, and all at their max."""
    return [{name: getattr(span, label) for name, span in spans.items()} for label in Span._fields]


@cache
def _compiled(expression: str) -> tuple[size_expressions.Formula, frozenset[str]]:
    try:
        tree = size_expressions.parse(expression)
        return size_expressions.formula(tree), frozenset(size_expressions.names_in(tree))
    except ValueError:
        # Other exporters put any text in the name of a size.
        return (lambda sizes: sizes[expression]), frozenset([expression])


def _solve_span(axis: str, wanted: Span, name: str, others: Mapping[str, Span]) -> Span | None:
    """Return the span of one size that gives an axis the wanted span, if the axis is linear in that size."""
    try:
        offsets, at_one = (axis_span(axis, {**others, name: Span(one, one, one)}) for one in (0, 1))
        triples = zip(wanted, offsets, at_one, strict=True)
        solution = Span(*((size - offset) // (step - offset) for size, offset, step in triples))
        return solution if axis_span(axis, {**others, name: solution}) == wanted else None
    except (ArithmeticError, ValueError):
        return None


def _broken_conditions(conditions: Iterable[Condition], point: Mapping[str, int]) -> list[Condition]:
    def holds(condition: Condition) -> bool:
        try:
            return bool(axis_value(condition.expression, point))
        except (ArithmeticError, ValueError):
            return False

    return [condition for condition in conditions if not holds(condition)]


def _hinted_sizes(signature: Signature, profiles: Profiles) -> dict[str, Span]:
    ranges = {size.name: size for size in signature.sizes}
    spans: dict[str, Span] = {}
    sources: dict[str, str] = {}
    # Plain sizes first, so that "past + new" can be checked against its terms, or give the one that is missing.
    for source, axis, span in sorted(_claims(signature, profiles), key=lambda claim: claim[1] not in ranges):
        names = {axis} if axis in ranges else names_in(axis)
        if len(unknown := [str(name) for name in names if name not in spans]) == 1:
            if not (solution := _solve_span(str(axis), span, unknown[0], spans)):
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


def _is_numbers(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(one, Integral) for one in given)


def _claims(signature: Signature, profiles: Profiles) -> Iterator[tuple[str, int | str, Span]]:
    """Yield what the profiles say of each axis or size: where they say it, the axis or size, and its span."""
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


def _with_implied_sizes(signature: Signature, hinted: Mapping[str, Span]) -> dict[str, Span]:
    spans = dict(hinted)
    for find in (_span_of_twins, _forced_span):
        for size in signature.sizes:
            if size.name not in spans and (span := find(signature, size, spans)):
                spans |= {size.name: span} if span.min in size and span.max in size else {}
    return spans


def _span_of_twins(signature: Signature, size: SizeRange, spans: Mapping[str, Span]) -> Span | None:
    """For a size that nobody named, return the span of those with its example on the same axis of other inputs."""
    # `Dim.DYNAMIC` gives a mask a batch size of its own, and each tensor of a cache its own length.
    examples = {one.name: one.example for one in signature.sizes}
    axes = [(spec.name, axis, str(one)) for spec in signature.inputs for axis, one in enumerate(spec.shape)]
    own = next((axis for name, axis, one in axes if one == size.name == f"{name}_dim{axis}"), None)
    twins = {spans[one] for _, axis, one in axes if axis == own and one in spans and examples[one] == size.example}
    return twins.pop() if len(twins) == 1 and size.example is not None else None


def _forced_span(signature: Signature, size: SizeRange, spans: Mapping[str, Span]) -> Span | None:
    """Return the one span that the conditions leave a size, as a mask is as long as cache and new tokens together."""
    linear = (one for one in signature.conditions if _LINEAR_RELATION.fullmatch(one.expression))
    conditions = [one for one in linear if names_in(one.expression) - spans.keys() == {size.name}]

    def is_only_value(value: int, point: Mapping[str, int]) -> bool:
        below, at, above = (_broken_conditions(conditions, {**point, size.name: value + step}) for step in (-1, 0, 1))
        return bool(below and above and not at)

    for sides in filter(None, (_LINEAR_RELATION.fullmatch(one.expression) for one in conditions)):
        span = _solve_span(f"({sides[1]}) - ({sides[2]})", Span(0, 0, 0), size.name, spans)
        if span and all(map(is_only_value, span, points_of(spans))):
            return span
    return None


def _growing(signature: Signature) -> set[int | str]:
    """Return the sizes of states that an update changes, such as a cache's length."""
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    pairs = (zip(shapes.get(spec.updates or "", ()), spec.shape, strict=False) for spec in signature.outputs)
    return {old for pair in pairs for old, new in pair if old != new}


def _default(size: SizeRange, starts_empty: bool = False) -> Span:
    """Return a size's span from the export alone."""
    # Unless the size `starts_empty`, 0 has to be asked for, since few models mean to take an empty tensor.
    least = max(size.lower or 0, 0 if starts_empty else 1)
    usual = max(least, _GUESSED_EXAMPLE) if size.example is None else size.example
    is_bounded = size.upper is not None and size.upper <= LARGEST_SIZE
    greatest = size.upper if is_bounded and size.upper is not None else max(usual, least) * _GUESSED_GROWTH
    return Span(min(least, usual, greatest), min(usual, greatest), greatest)


def _move_to_valid(
    conditions: Sequence[Condition], end: dict[str, int], usual: Mapping[str, int], free: list[str]
) -> None:
    """Where an end of the default ranges breaks a condition, take each size only as far from the example as works."""
    if not _broken_conditions(conditions, end):
        return
    goals = {name: end[name] for name in free}
    end.update((name, usual[name]) for name in free)
    for name, goal in goals.items():
        candidates = range(goal, usual[name], 1 if goal < usual[name] else -1)[:_LONGEST_SEARCH]
        end[name] = next(
            (one for one in candidates if not _broken_conditions(conditions, end | {name: one})), usual[name]
        )


def _unbounded_message(signature: Signature, unbounded: Sequence[SizeRange]) -> str:
    def place(size: SizeRange) -> str:
        axes = ((spec.name, axis, one) for spec in signature.inputs for axis, one in enumerate(spec.shape))
        uses = (f"axis {axis} of {name}" for name, axis, one in axes if one == size.name or size.name in names_in(one))
        return next(uses, f"the value of {size.input}")

    listing = ", ".join(f"{size.name} ({place(size)})" for size in unbounded)
    name, span = unbounded[0].name, tuple(_default(unbounded[0]))
    return (
        f"an engine needs an upper bound on every dynamic size, and {signature.name} has none for {listing}. Give a "
        f"profile of (min, opt, max) for the input or the size, such as {name}: {span} "
        f"(--profile {name}={','.join(map(str, span))}); export with a max; or set guess_profiles (--guess-profiles)"
    )
