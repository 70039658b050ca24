"""Works out the range of shapes that an engine is built for."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracemark.backends.tensorrt.hints import check_keys, hinted_sizes
from tracemark.backends.tensorrt.implied_sizes import with_implied
from tracemark.backends.tensorrt.settings import Profiles, checked_profiles
from tracemark.backends.tensorrt.spans import Span, axis_span, broken, names_in, points_of
from tracemark.errors import TracemarkWarning, UsageError
from tracemark.signatures.signature import Condition, Signature, SizeRange

LARGEST_SIZE = 2**31 - 2
"""A bound beyond this one is a dtype's, and says nothing of the model."""

_GUESSED_EXAMPLE = 8
_GUESSED_GROWTH = 4
_LONGEST_SEARCH = 4096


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
    """For a graph that stands alone."""
    profiles = checked_profiles(profiles)
    check_keys(profiles, [signature])
    return profile_of(signature, resolve_sizes(signature, profiles, guess))


def profile_of(signature: Signature, sizes: Mapping[str, Span]) -> Profile:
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


def resolve_sizes(signature: Signature, profiles: Profiles, guess: bool) -> dict[str, Span]:
    """Each named size's span: from the profiles, or else from the export's range and example."""
    hinted = with_implied(signature, hinted_sizes(signature, profiles))
    free = [size for size in signature.sizes if size.name not in hinted]
    unbounded = [size for size in free if size.upper is None or size.upper > LARGEST_SIZE]
    if unbounded and not guess:
        raise UsageError(_lacking(signature, unbounded))
    points = points_of(hinted | {size.name: _default(size, size.name in _growing(signature)) for size in free})
    for end in (points[0], points[2]):
        _retreat(signature.conditions, end, points[1], [size.name for size in free])
    for label, point in zip(Span._fields, points, strict=True):
        if failed := broken(signature.conditions, point):
            facts = " and ".join(f"{name} = {point[name]}" for name in sorted(names_in(failed[0].expression)))
            raise UsageError(
                f"the {label} of the profile of {signature.name} has {facts}, "
                f"but {failed[0].expression} is expected, as {failed[0].reason}"
            )
    sizes = {size.name: Span(*(point[size.name] for point in points)) for size in signature.sizes}
    if unbounded:
        guesses = ", ".join(f"{size.name} = {tuple(sizes[size.name])}" for size in unbounded)
        warnings.warn(f"guessed (min, opt, max) for {signature.name}: {guesses}", TracemarkWarning, stacklevel=2)
    return sizes


def _growing(signature: Signature) -> set[int | str]:
    """The sizes of states that an update changes, such as a cache's length."""
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    pairs = (zip(shapes.get(spec.updates or "", ()), spec.shape, strict=False) for spec in signature.outputs)
    return {old for pair in pairs for old, new in pair if old != new}


def _default(size: SizeRange, starts_empty: bool = False) -> Span:
    """Any other empty tensor has to be asked for, since few models mean to take one."""
    least = max(size.lower or 0, 0 if starts_empty else 1)
    usual = max(least, _GUESSED_EXAMPLE) if size.example is None else size.example
    is_bounded = size.upper is not None and size.upper <= LARGEST_SIZE
    greatest = size.upper if is_bounded and size.upper is not None else max(usual, least) * _GUESSED_GROWTH
    return Span(min(least, usual, greatest), min(usual, greatest), greatest)


def _retreat(conditions: Sequence[Condition], end: dict[str, int], usual: Mapping[str, int], free: list[str]) -> None:
    """Where an end of the default ranges breaks a condition, take each size only as far from the example as works."""
    if not broken(conditions, end):
        return
    goals = {name: end[name] for name in free}
    end.update((name, usual[name]) for name in free)
    for name, goal in goals.items():
        candidates = range(goal, usual[name], 1 if goal < usual[name] else -1)[:_LONGEST_SEARCH]
        end[name] = next((one for one in candidates if not broken(conditions, end | {name: one})), usual[name])


def _lacking(signature: Signature, unbounded: Sequence[SizeRange]) -> str:
    def place(size: SizeRange) -> str:
        axes = ((spec.name, axis, one) for spec in signature.inputs for axis, one in enumerate(spec.shape))
        uses = (f"axis {axis} of {name}" for name, axis, one in axes if one == size.name or size.name in names_in(one))
        return next(uses, f"the value of {size.input}")

    listing = ", ".join(f"{size.name} ({place(size)})" for size in unbounded)
    return (
        f"an engine needs an upper bound on every dynamic size, and {signature.name} has none for {listing}. Give a "
        f"profile of (min, opt, max) for the input or the size, such as {unbounded[0].name}: "
        f"{tuple(_default(unbounded[0]))}; export with a max; or ask to guess profiles"
    )
