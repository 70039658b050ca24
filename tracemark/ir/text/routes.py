"""The text of a route. It is made of plain calls, so the parser needs only their functions."""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import Any

from tracemark.ir.types import check
from tracemark.signatures.signature import Condition, Route, Signature, SizeRange, Step, TensorSpec


class _Input(TensorSpec):
    """Tells an input from an output while a route is parsed."""


def route_lines(route: Route) -> Iterator[str]:
    signature = route.signature
    facts: dict[str, tuple[Any, ...]] = {
        "takes": signature.inputs,
        "size_range": signature.sizes,
        "condition": signature.conditions,
        "step": route.steps,
        "gives": signature.outputs,
    }
    yield "route("
    yield f"    {signature.name!r},"
    for function, some in facts.items():
        for fact in some:
            fields = [list(field) if isinstance(field, tuple) else field for field in astuple(fact)]
            yield f"    {function}({', '.join(map(repr, fields[:-1] if fields[-1] is None else fields))}),"
    yield ")"


def route_functions(routes: dict[str, Route]) -> dict[str, Callable[..., Any]]:
    """Calling `route` adds one to `routes`."""

    def route(name: str, *facts: Any) -> None:
        kinds: tuple[Any, ...] = _Input, TensorSpec, SizeRange, Condition, Step
        check(all(type(fact) in kinds for fact in facts), "a route has inputs, sizes, conditions, steps and outputs")
        inputs, outputs, sizes, conditions, steps = (tuple(one for one in facts if type(one) is kind) for kind in kinds)
        inputs = tuple(TensorSpec(*astuple(spec)) for spec in inputs)
        routes[name] = Route(Signature(name, inputs, outputs, sizes, conditions), steps)

    return {"route": route, "takes": _Input, "size_range": SizeRange, "step": Step, "gives": TensorSpec}
