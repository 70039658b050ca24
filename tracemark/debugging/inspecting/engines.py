"""Reads what an artifact's TensorRT engines were built for, and works out the sizes that it therefore accepts."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import NamedTuple

from tracemark.errors import ArtifactError
from tracemark.formats.artifact import Artifact, EngineProfile
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Condition, Route, SizeRange
from tracemark.support.json_files import from_json, member

_MOST_SIZES_TRIED = 4


@dataclass(frozen=True, slots=True)
class InspectedEngine:
    library: str
    """The package that built it: `"tensorrt_rtx"` or `"tensorrt"`."""
    version: str
    compute_capabilities: tuple[int, ...]
    """The GPUs that it runs on. There are none for `"tensorrt"`, which builds for the GPU in its machine."""
    profile: EngineProfile

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.compute_capabilities))
        gpus = f"compute capability {listed}" if listed else "the GPU that built it"
        return f"{self.library} {self.version}, for {gpus}"


class _Limit(NamedTuple):
    """The range that an engine puts on an expression in an entry point's sizes."""

    expression: str
    least: int
    most: int
    engine: str


def read_engines(artifact: Artifact) -> dict[str, InspectedEngine]:
    """Return the engines by part. One that has left its folder has no settings, and is left out."""
    engines = {name: part.engine for name, part in artifact.parts.items() if part.engine and part.engine.settings}
    keys = [one.name for one in fields(InspectedEngine)]
    try:
        stored = {name: {key: member(one.settings, key) for key in keys} for name, one in engines.items()}
        return {name: from_json(InspectedEngine, settings) for name, settings in stored.items()}
    except ValueError as error:
        raise ArtifactError(f"{artifact.path} is damaged: an engine's settings cannot be read: {error}") from error


def as_accepted(artifact: Artifact, route: Route, engines: Mapping[str, InspectedEngine]) -> Route:
    """Add the engines' profiles to a route's signature: as ranges of its sizes, or else as conditions on them."""
    sizes, limits = {size.name: size for size in route.signature.sizes}, list(_limits(artifact, route, engines))
    for limit in limits:
        if size := sizes.get(limit.expression):
            upper = limit.most if size.upper is None else min(size.upper, limit.most)
            lower = limit.least if size.lower is None else max(size.lower, limit.least)
            sizes[size.name] = replace(size, lower=lower, upper=upper)
    further = {
        f"{one.least} <= {one.expression} <= {one.most}": f"the engine {one.engine!r} was built for that"
        for one in limits
        if one.expression not in sizes and not _is_implied(one, sizes)
    }
    conditions = (*route.signature.conditions, *(Condition(*one) for one in further.items()))
    return replace(route, signature=replace(route.signature, sizes=tuple(sizes.values()), conditions=conditions))


def _limits(artifact: Artifact, route: Route, engines: Mapping[str, InspectedEngine]) -> Iterator[_Limit]:
    """Follow the shapes along the route, since each part has its own names for sizes. None is a size set by data."""
    shapes: dict[str, list[str | None]] = {spec.name: list(map(str, spec.shape)) for spec in route.signature.inputs}
    values = {size.input: size.name for size in route.signature.sizes if size.input}
    for step in route.steps:
        signature = artifact.parts[step.part].signature
        profile = engines[step.part].profile if step.part in engines else EngineProfile({}, {})
        outer: dict[str, str] = {}
        for spec, tensor in zip(signature.inputs, step.inputs, strict=True):
            shape = shapes.get(tensor, [])
            outer |= {own: axis for own, axis in zip(spec.shape, shape, strict=False) if isinstance(own, str) and axis}
            spans = list(zip(shape, zip(*profile.shapes.get(spec.name, ()), strict=False), strict=False))
            if tensor in values:
                outer |= {size.name: values[tensor] for size in signature.sizes if size.input == spec.name}
                spans.append((values[tensor], profile.values.get(spec.name, ())))
            yield from (_Limit(axis, min(span), max(span), step.part) for axis, span in spans if axis and span)
        for spec, tensor in zip(signature.outputs, step.outputs, strict=True):
            shapes[tensor] = [_in_terms_of(outer, str(axis)) for axis in spec.shape]


def _in_terms_of(outer: Mapping[str, str], axis: str) -> str | None:
    """Rewrite a part's axis in the entry point's sizes, or return None if those do not settle it."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return size_expressions.parse(outer[node.id]) if node.id in names else node

    try:
        names = size_expressions.names_in(tree := size_expressions.parse(axis))
        return outer.get(axis) or ast.unparse(Substitute().visit(tree))
    except (KeyError, ValueError):
        return outer.get(axis)


def _is_implied(limit: _Limit, sizes: Mapping[str, SizeRange]) -> bool:
    """Return whether a limit holds at every corner of the sizes' ranges."""
    try:
        tree = size_expressions.parse(limit.expression)
        ends = {name: (sizes[name].lower, sizes[name].upper) for name in size_expressions.names_in(tree)}
        if len(ends) > _MOST_SIZES_TRIED or any(None in pair for pair in ends.values()):
            return False
        value = size_expressions.formula(tree)
        corners = (dict(zip(ends, corner, strict=True)) for corner in product(*ends.values()))
        return all(limit.least <= value(corner) <= limit.most for corner in corners)
    except (ArithmeticError, KeyError, ValueError):
        return False
