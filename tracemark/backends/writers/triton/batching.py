"""Decides which parts Triton may batch. It joins requests along axis 0 of every input, and cuts every output there."""

from tracemark.backends.build import Build
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Route, Signature

_USUAL_BATCH = 64


def batch_limits(build: Build, wanted: int | None) -> dict[str, int]:
    """Return the most rows that each part may take at once, or 0 for one that must not be batched.

    The limit is also the most that one request may have, so by default it admits the example.
    """
    limits = {name: _limit(part.signature, wanted) for name, part in build.parts.items()}
    for route in build.routes:
        for step in () if is_whole(route, build) else route.steps:
            if not _can_batch_inside(route.signature, build.parts[step.part].signature):
                limits[step.part] = 0
    return limits


def is_whole(route: Route, build: Build) -> bool:
    """Return whether an entry point is a single part of its own, and so needs no ensemble."""
    name = route.signature.name
    return name in build.parts and route.steps == Route.whole(build.parts[name].signature).steps


def _limit(signature: Signature, wanted: int | None) -> int:
    rows, specs = signature.rows, (*signature.inputs, *signature.outputs)
    if not rows or not rows.isolated or any(rows.axis(spec) != 0 for spec in specs):
        return 0
    ranges = [size for size in signature.sizes if size.name in rows.sizes]
    most = max(_USUAL_BATCH, *(size.example or 0 for size in ranges)) if wanted is None else wanted
    conditions = []
    for tree in (size_expressions.parse(condition.expression) for condition in signature.conditions):
        if not (names := size_expressions.names_in(tree)).isdisjoint(rows.sizes):
            if not names.issubset(rows.sizes):
                return 0
            conditions.append(size_expressions.formula(tree))

    def takes(count: int) -> bool:
        sizes = dict.fromkeys(rows.sizes, count)
        return all(count in size for size in ranges) and all(holds(sizes) for holds in conditions)

    # Requests that are each valid must stay so when they are joined, and none that is valid may be shut out.
    allowed = [count for count in range(1, most + 1) if takes(count)]
    return len(allowed) if allowed == list(range(1, len(allowed) + 1)) else 0


def _can_batch_inside(entry_point: Signature, part: Signature) -> bool:
    """Return whether a part's rows are those of the request, and its shapes are the same with batching as without."""
    specs, rows = (*part.inputs, *part.outputs), {spec.shape[0] for spec in entry_point.inputs if spec.shape}
    return all(len(spec.shape) > 1 and spec.shape[0] in rows for spec in specs)
