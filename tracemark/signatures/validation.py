"""Checks that signatures, routes, parts and states fit together, in the IR and in artifacts.

A digest shows only that a file is as someone wrote it, so readers check this too. Each fault is a sentence. Only the
first that a function yields is sure to be a cause, and not a consequence.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from tracemark.signatures import size_expressions
from tracemark.signatures.signature import ITEM_SIZES, Route, Rows, Signature, TensorSpec, stored_bytes
from tracemark.support.limits import MOST_AXES


def layout_faults(
    routes: Sequence[Route], parts: Mapping[str, Signature], states: Sequence[TensorSpec]
) -> Iterator[str]:
    """Yield the faults of all the entry points and states of an artifact."""
    if not routes:
        yield "it has no entry point"
    yield from repeats("entry points", (route.signature.name for route in routes))
    yield from repeats("states", (state.name for state in states))
    for state in states:
        if len(state.shape) > MOST_AXES or stored_bytes(state) is None:
            yield f"no state can be {state!s:.200}"
    yield from filter(None, (wiring_fault(route, parts, states) for route in routes))


def wiring_fault(route: Route, parts: Mapping[str, Signature | None], states: Iterable[TensorSpec]) -> str | None:
    """Return the first reason why a route cannot run on these parts and states, or None if it can."""
    signature = route.signature
    faults = chain(_step_faults(route, parts), _update_faults(signature, states), signature_faults(signature))
    return next((f"the wiring of the entry point {signature.name!r} does not fit: {one}" for one in faults), None)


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
    if signature.rows and not _rows_fit(signature.rows, signature):
        yield f"what it says about the rows {named} does not fit its inputs and outputs"


def _rows_fit(rows: Rows, signature: Signature) -> bool:
    def counts(sizes: tuple[str, ...], specs: Iterable[TensorSpec]) -> set[int]:
        return {sum(size in sizes for size in spec.shape) for spec in specs}

    inputs, outputs = signature.inputs, signature.outputs
    has_rows = counts(rows.sizes, inputs) - {0} == {1} == counts(rows.sizes, outputs)
    is_usable = has_rows and 0 <= rows.call_cost < 2**48 and not any(spec.updates for spec in outputs)
    if not (padding := rows.padding):
        return is_usable
    masks = [(rows.axis(one), padding.axis(one), len(one.shape)) for one in inputs if one.name == padding.mask]
    has_positions = counts(padding.sizes, inputs) <= {0, 1} and counts(padding.sizes, outputs) == {0}
    return is_usable and masks == [(0, 1, 2)] and has_positions


def dtype_faults(signatures: Iterable[Signature]) -> Iterator[str]:
    """Yield the dtypes that Tracemark never writes. An engine from another exporter's ONNX can have any."""
    for spec in (spec for one in signatures for spec in (*one.inputs, *one.outputs) if spec.dtype not in ITEM_SIZES):
        yield f"{spec.name!r} has the unknown dtype {spec.dtype[:80]!r}"


def repeats(things: str, names: Iterable[str]) -> Iterator[str]:
    return (f"it has two {things} named {name!r}" for name, count in Counter(names).items() if count > 1)


def fits_state(spec: TensorSpec, initial: TensorSpec) -> bool:
    """Return whether a tensor has a state's dtype and shape. An axis that starts empty matches any length."""
    sizes = zip(spec.shape, initial.shape, strict=False)
    return _same_dtype_and_rank(spec, initial) and all(first in (0, size) for size, first in sizes)


def _step_faults(route: Route, parts: Mapping[str, Signature | None]) -> Iterator[str]:
    known = {spec.name: spec for spec in route.signature.inputs}
    for step in route.steps:
        part = parts.get(step.part)
        if not part or (len(part.inputs), len(part.outputs)) != (len(step.inputs), len(step.outputs)):
            yield f"no part {step.part!r} has {len(step.inputs)} inputs and {len(step.outputs)} outputs"
            return
        for name, wanted in zip(step.inputs, part.inputs, strict=True):
            if not _fits(known.get(name), wanted):
                yield f"the part {step.part!r} takes {wanted}, and nothing before it gives that as {name!r}"
        for name, given in zip(step.outputs, part.outputs, strict=True):
            if name in known:
                yield f"{name!r} is given twice"
            known[name] = given
    for wanted in route.signature.outputs:
        if not _fits(known.get(wanted.name), wanted):
            yield f"no part gives the output {wanted}"


def _fits(given: TensorSpec | None, wanted: TensorSpec) -> bool:
    if given is None or not _same_dtype_and_rank(given, wanted):
        return False
    # Each part has its own names for sizes, so only fixed sizes can be compared.
    sizes = zip(given.shape, wanted.shape, strict=True)
    return all(ours == theirs for ours, theirs in sizes if isinstance(ours, int) and isinstance(theirs, int))


def _same_dtype_and_rank(one: TensorSpec, other: TensorSpec) -> bool:
    return (one.dtype, len(one.shape)) == (other.dtype, len(other.shape))


def _update_faults(signature: Signature, states: Iterable[TensorSpec]) -> Iterator[str]:
    inputs = {spec.name: spec for spec in signature.inputs}
    known = {state.name: state for state in states}
    for name, state in known.items():
        if (taken := inputs.get(name)) and not fits_state(taken, state):
            yield f"it takes {taken}, but the state is {state}"
    for output in signature.outputs:
        if output.updates in known and not fits_state(output, known[output.updates]):
            yield f"it gives {output}, but the state is {known[output.updates]}"
        elif output.updates is not None and output.updates not in known and output.updates not in inputs:
            yield f"the output {output.name!r} updates {output.updates!r}, which is no input"
