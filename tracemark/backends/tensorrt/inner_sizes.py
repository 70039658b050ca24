"""Carries an entry point's profile through to the sizes of its parts."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tracemark.backends.tensorrt.profiles import LARGEST_SIZE, Span, as_span, axis_span, hint_for
from tracemark.backends.tensorrt.settings import Profiles
from tracemark.ir import Dim, Module, Symbol, dims
from tracemark.passes.partitioning.sizes import resize_graph, sizes_by_step
from tracemark.signatures.signature import Route, SizeRange


def data_sizes(module: Module) -> list[str]:
    """Return the names of the sizes that become known only as the model runs."""
    entries = module.entry_points.values()
    bound = (size for entry in entries for op in entry.graph for size in op.binds if size not in entry.input_sizes())
    return list(dict.fromkeys(size.name for size in bound))


def part_spans(
    module: Module, outer: Mapping[str, Mapping[str, Span]], profiles: Profiles
) -> dict[str, dict[str, Span]]:
    """Return spans by size that cover every run of each part. Unbounded sizes that depend on data are left out."""
    merged: dict[str, dict[str, Span | None]] = {name: {} for name in module.entry_points}
    for name, route in module.all_routes().items():
        for part, spans in _spans_along(module, route, dict(outer[name]), profiles):
            merged[part] = {size: _joined(span, merged[part].get(size, span)) for size, span in spans.items()}
    return {part: {size: span for size, span in spans.items() if span} for part, spans in merged.items()}


def within_profiles(module: Module, outer: Mapping[str, Mapping[str, Span]], profiles: Profiles) -> Module:
    """Return a copy whose sizes end where their profiles do, since some rewrites suit only small tensors."""
    bounded, spans = module.clone(), part_spans(module, outer, profiles)
    for name, part in bounded.entry_points.items():
        sizes = (size for size in part.input_sizes() if size.name in spans[name])
        limits: dict[Symbol, Dim] = {size: replace(size, upper=_upper(size, spans[name])).dim for size in sizes}
        resize_graph(part.graph, partial(dims.substitute, values=limits))
    for name, route in bounded.routes.items():
        ranges = tuple(replace(size, upper=_upper(size, outer[name])) for size in route.signature.sizes)
        bounded.routes[name] = replace(route, signature=replace(route.signature, sizes=ranges))
    return bounded


def _upper(size: Symbol | SizeRange, spans: Mapping[str, Span]) -> int:
    """Return a size's upper bound. It is never below the example, since a slice, say, may be valid at nothing less."""
    return max(spans[size.name].max, size.example or 0)


def _spans_along(
    module: Module, route: Route, known: dict[str, Span], profiles: Profiles
) -> Iterator[tuple[str, dict[str, Span | None]]]:
    for step, sizes in zip(route.steps, sizes_by_step(module, route), strict=True):
        part = module.entry_points[step.part]
        own = {size: sizes[size.name] for size in part.input_sizes()}
        # A size that arrives as a 0-d tensor is bound by the part that takes it.
        arriving = [(size, size.upper) for size, dim in own.items() if dims.symbols(dim) and str(dim) not in known]
        made = [
            (size, dims.substitute(op.operands[0].type.numel, own) if op.kind == "nonzero" else size.upper)
            for op in part.graph
            for size in op.binds
            if size not in own
        ]
        for size, most in [*(one for one in arriving if part.input_sizes()[one[0]]), *made]:
            if (given := hint_for(profiles, route.signature.name, size.name)) is not None:
                known[size.name] = as_span(f"the profile of {size.name}", given)
            elif math.isfinite(size.lower) and (limit := _limit(most, known)):
                known[size.name] = Span(int(size.lower), max(limit.opt, int(size.lower)), limit.max)
        yield step.part, {size.name: _within(_span(dim, known), size) for size, dim in own.items()}


def _limit(most: Dim | float, known: Mapping[str, Span]) -> Span | None:
    if isinstance(most, float | int):
        return Span(int(most), int(most), int(most)) if most <= LARGEST_SIZE else None
    return _span(most, known)


def _span(dim: Dim, known: Mapping[str, Span]) -> Span | None:
    sizes = dims.symbols(dim)
    if not all(size.name in known for size in sizes):
        return None
    if isinstance(dim, int):
        return Span(dim, dim, dim)
    at_points = axis_span(str(dim), known)
    if dims.grows_with_its_sizes(dim):
        return at_points
    ranged: dict[Symbol, Dim] = {one: Symbol(one.name, known[one.name].min, known[one.name].max).dim for one in sizes}
    least, most = dims.bounds(dims.substitute(dim, ranged))
    return Span(int(least), at_points.opt, int(most)) if math.isfinite(most - least) else None


def _within(span: Span | None, size: Symbol) -> Span | None:
    return span and Span(*(int(min(max(value, size.lower), size.upper)) for value in span))


def _joined(one: Span | None, other: Span | None) -> Span | None:
    return one and other and other.joined(one)
