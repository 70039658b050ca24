"""Extends the profiles that a user gave to the sizes that go with them."""

import re
from collections.abc import Mapping

from tracemark.backends.tensorrt.spans import Span, broken, names_in, points_of, solve
from tracemark.signatures.signature import Signature, SizeRange

_LINEAR_RELATION = re.compile(r"([\w +*-]+) [<>=]= ([\w +*-]+)")


def with_implied(signature: Signature, hinted: Mapping[str, Span]) -> dict[str, Span]:
    spans = dict(hinted)
    for find in (_of_twins, _forced):
        for size in signature.sizes:
            if size.name not in spans and (span := find(signature, size, spans)):
                spans |= {size.name: span} if span.min in size and span.max in size else {}
    return spans


def _of_twins(signature: Signature, size: SizeRange, spans: Mapping[str, Span]) -> Span | None:
    """`Dim.DYNAMIC` gives a mask a batch size of its own, and each tensor of a cache its own length.

    So a size that nobody named follows those that have its example on the same axis of other inputs.
    """
    examples = {one.name: one.example for one in signature.sizes}
    axes = [(spec.name, axis, str(one)) for spec in signature.inputs for axis, one in enumerate(spec.shape)]
    own = next((axis for name, axis, one in axes if one == size.name == f"{name}_dim{axis}"), None)
    twins = {spans[one] for _, axis, one in axes if axis == own and one in spans and examples[one] == size.example}
    return twins.pop() if len(twins) == 1 and size.example is not None else None


def _forced(signature: Signature, size: SizeRange, spans: Mapping[str, Span]) -> Span | None:
    """The one value that the conditions leave it, as a mask is as long as the cache and the new tokens together."""
    linear = (one for one in signature.conditions if _LINEAR_RELATION.fullmatch(one.expression))
    conditions = [one for one in linear if names_in(one.expression) - spans.keys() == {size.name}]

    def is_only_value(value: int, point: Mapping[str, int]) -> bool:
        below, at, above = (broken(conditions, {**point, size.name: value + step}) for step in (-1, 0, 1))
        return bool(below and above and not at)

    for sides in filter(None, (_LINEAR_RELATION.fullmatch(one.expression) for one in conditions)):
        span = solve(f"({sides[1]}) - ({sides[2]})", Span(0, 0, 0), size.name, spans)
        if span and all(map(is_only_value, span, points_of(spans))):
            return span
    return None
