"""Carries the profiles of a bundle's entry points along their steps, to the parts."""

from collections.abc import Iterator, Mapping
from typing import Any

from tracemark.backends.tensorrt.hints import hint_for
from tracemark.backends.tensorrt.profiles import resolve_sizes
from tracemark.backends.tensorrt.settings import Profiles
from tracemark.backends.tensorrt.spans import Span, axis_value, names_in, points_of
from tracemark.errors import UsageError
from tracemark.formats.artifact import Artifact
from tracemark.signatures.signature import Route, TensorSpec

_Shapes = list[list[int]]


def sizes_of_parts(bundle: Artifact, profiles: Profiles, guess: bool) -> dict[str, dict[str, Span] | UsageError]:
    """An entry point whose sizes cannot be found gives its error to each of its parts, and does not stop the others."""
    found: dict[str, dict[str, Span]] = {}
    errors: dict[str, UsageError] = {}
    for route in bundle.routes:
        try:
            along = list(_along(bundle, route, profiles, guess))
        except UsageError as error:
            errors |= dict.fromkeys((step.part for step in route.steps), error)
            continue
        for part, sizes in along:
            found[part] = {name: found.get(part, sizes)[name].joined(span) for name, span in sizes.items()}
    return {**found, **errors}


def _along(bundle: Artifact, route: Route, profiles: Profiles, guess: bool) -> Iterator[tuple[str, dict[str, Span]]]:
    known = resolve_sizes(route.signature, profiles, guess)
    shapes = {spec.name: _shapes(spec, known) for spec in route.signature.inputs}
    for step in route.steps:
        signature = bundle.parts[step.part].signature
        # What depends on the data has no span so far, and may have a profile of its own.
        given = {size.name: hint_for(profiles, step.part, size.name) for size in signature.sizes}
        hints: dict[str, Any] = {name: hint for name, hint in given.items() if name not in known}
        hints |= {size.name: known[size.name] for size in signature.sizes if size.input and size.name in known}
        hints |= {
            own.name: shapes.get(name) for own, name in zip(signature.inputs, step.inputs, strict=False) if own.shape
        }
        sizes = resolve_sizes(signature, hints, guess)
        known = sizes | known
        shapes |= {name: _shapes(own, sizes) for own, name in zip(signature.outputs, step.outputs, strict=False)}
        yield step.part, sizes


def _shapes(spec: TensorSpec, sizes: Mapping[str, Span]) -> _Shapes | None:
    """The least, usual and greatest shape, where the sizes determine them in that order."""
    if not all(names_in(axis) <= sizes.keys() for axis in spec.shape):
        return None
    shapes = [[axis_value(axis, point) for axis in spec.shape] for point in points_of(sizes)]
    return shapes if all(least <= usual <= most for least, usual, most in zip(*shapes, strict=True)) else None
