"""Checks that what an artifact says of itself makes sense. A digest shows only that it is as someone wrote it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tracemark.formats.dtypes import ITEM_SIZES, stored_bytes
from tracemark.signatures import size_expressions
from tracemark.signatures.signature import Route, Signature, TensorSpec
from tracemark.signatures.validation import wiring_fault
from tracemark.support.limits import MOST_AXES


def layout_faults(
    routes: Sequence[Route], parts: Mapping[str, Signature], states: Sequence[TensorSpec]
) -> Iterator[str]:
    """Each is a sentence. Only the first is sure to be a cause, and not a consequence."""
    if not routes:
        yield "it has no entry point"
    yield from repeats("entry points", (route.signature.name for route in routes))
    yield from repeats("states", (state.name for state in states))
    for state in states:
        if len(state.shape) > MOST_AXES or stored_bytes(state) is None:
            yield f"no state can be {state!s:.200}"
    yield from filter(None, (wiring_fault(route, parts, states) for route in routes))
    for route in routes:
        yield from signature_faults(route.signature)


def signature_faults(signature: Signature) -> Iterator[str]:
    named = f"of {signature.name!r}"
    yield from repeats(f"inputs {named}", (spec.name for spec in signature.inputs))
    yield from repeats(f"outputs {named}", (spec.name for spec in signature.outputs))
    sizes = {size.name for size in signature.sizes}
    axes = (axis for spec in signature.inputs for axis in spec.shape if isinstance(axis, str) and axis not in sizes)
    for text in dict.fromkeys([*axes, *(condition.expression for condition in signature.conditions)]):
        try:
            size_expressions.formula(tree := size_expressions.parse(text))
            if not size_expressions.names_in(tree) <= sizes:
                yield f"{text[:80]!r} is not about the sizes {named}"
        except ValueError as error:
            yield f"in the signature {named}, {error}"
    for spec in (*signature.inputs, *signature.outputs):
        if len(spec.shape) > MOST_AXES or any(isinstance(axis, int) and not 0 <= axis < 2**63 for axis in spec.shape):
            yield f"no tensor can be {spec!s:.200}"


def dtype_faults(signatures: Iterable[Signature]) -> Iterator[str]:
    """For those that Tracemark made. An engine from another exporter's ONNX can have any dtype."""
    for spec in (spec for one in signatures for spec in (*one.inputs, *one.outputs) if spec.dtype not in ITEM_SIZES):
        yield f"{spec.name!r} has the unknown dtype {spec.dtype[:80]!r}"


def repeats(things: str, names: Iterable[str]) -> Iterator[str]:
    return (f"it has two {things} named {name!r}" for name, count in Counter(names).items() if count > 1)
