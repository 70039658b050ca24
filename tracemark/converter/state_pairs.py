"""Turns the inputs and outputs that the user pairs up into state."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from tracemark.errors import UsageError
from tracemark.ir import EntryPoint, TensorType
from tracemark.ir.constants import Constant, Stored

StatePairs = Mapping[str, str | None]
"""By a state's name, which is also that of the input that reads it: the output that is its next value, if any."""


def checked_pairs(pairs: StatePairs | None) -> StatePairs:
    if pairs is None:
        return {}
    if not isinstance(pairs, Mapping) or not all(
        isinstance(name, str) and isinstance(output, str | None) for name, output in pairs.items()
    ):
        raise UsageError(f"state_pairs takes a mapping from the names of inputs to those of outputs, not {pairs!r}")
    return dict(pairs)


def pair_states(
    entries: Sequence[EntryPoint], pairs: Mapping[str, StatePairs], buffers: Collection[str]
) -> dict[str, Constant]:
    """Mark the outputs, and give each state's initial value: zeros, with length 0 on every axis that can vary."""
    uses: dict[str, list[TensorType]] = {name: [] for own in pairs.values() for name in own}
    if taken := sorted(uses.keys() & buffers):
        raise UsageError(f"state_pairs has {taken[0]!r}, which is already the state of a buffer")
    inputs = dict.fromkeys(name for entry in entries for name in entry.input_names)
    if unread := [name for name in uses if name not in inputs]:
        raise UsageError(f"state_pairs has {unread[0]!r}, which is no input; the inputs are {', '.join(inputs)}")
    for entry in entries:
        own = pairs[entry.name]
        for argument in (one for one in entry.graph.arguments if one.name in uses):
            if argument.name not in own:
                raise UsageError(
                    f"the input {argument.name!r} of {entry.name!r} has the name of a state; "
                    "list it in that entry point's state_pairs to read the state, or rename it"
                )
            if argument.name in entry.input_sizes().values():
                raise UsageError(f"the input {argument.name!r} is an int that gives a size, and so cannot be a state")
            uses[argument.name].append(argument.type)
        for name, output in own.items():
            uses[name] += [] if output is None else [_mark_update(entry, output, name)]
    return {name: _initial(name, types) for name, types in uses.items()}


def _mark_update(entry: EntryPoint, output: str, state: str) -> TensorType:
    free = [one.name for one in entry.outputs if one.updates is None]
    if output not in free:
        problem = "already updates something" if output in entry.output_names else "is no output"
        raise UsageError(f"state_pairs has {output!r}, which {problem}; {entry.name!r} returns {', '.join(free)}")
    if any(one.updates == state for one in entry.outputs):
        raise UsageError(f"{entry.name!r} writes to its input {state!r}; pair it with None to keep what it writes")
    index = entry.output_names.index(output)
    entry.outputs[index] = replace(entry.outputs[index], updates=state)
    return entry.graph.results[index].type


def _initial(name: str, types: Sequence[TensorType]) -> Constant:
    first = types[0]
    misfit = UsageError(f"the state {name!r} cannot be {' and '.join(dict.fromkeys(map(str, types)))}")
    if any((one.dtype, one.rank) != (first.dtype, first.rank) for one in types):
        raise misfit
    shape = []
    for sizes in zip(*(one.shape for one in types), strict=True):
        fixed = {size for size in sizes if isinstance(size, int)}
        is_dynamic = not fixed.issuperset(sizes)
        if len(fixed) > 1 and not is_dynamic:
            raise misfit
        shape.append(0 if is_dynamic else fixed.pop())
    return Stored(torch.zeros(shape, dtype=first.dtype, device="cpu"), name)
