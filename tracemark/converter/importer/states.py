"""Turns written buffers, and the inputs and outputs that the user pairs up, into state.

*State* is a tensor that the runtime keeps between calls. Entry points that use the same buffer share its state.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import torch

from tracemark.converter.fx.arrays import address_range
from tracemark.converter.importer.entry_point import Imported, LiftedTensor, update_output
from tracemark.errors import ConversionError, UsageError
from tracemark.ir import EntryPoint, TensorType
from tracemark.ir.constants import Constant, Stored, memory_key

StatePairs = Mapping[str, str | None]
"""By a state's name, which is also that of the input that reads it: the output that is its next value, if any."""


def declare_states(programs: Sequence[Imported]) -> dict[str, Constant]:
    """Give each entry point an input for each state it uses and an output for each it writes. Return initial values."""
    names: dict[Hashable, str] = {}
    states: dict[str, Constant] = {}
    chosen: set[str] = set()
    for program in programs:
        given = _chosen_names(program)
        for lifted in program.lifted:
            if lifted.name not in given and not lifted.final:
                continue
            name = given.get(lifted.name) or names.get(memory_key(lifted.tensor), lifted.name)
            # The copy keeps later eager runs of the module from changing the initial value.
            initial = Stored(lifted.constant.tensor().clone(), name)
            if names.get(memory_key(lifted.tensor), name) != name:
                raise UsageError(f"the buffer {lifted.name!r} is given two state names")
            if name in states and memory_key(lifted.tensor) not in names:
                _check_sharing(name, states[name] == initial, name in chosen and lifted.name in given)
            names[memory_key(lifted.tensor)], states[name] = name, initial
        chosen.update(given.values())
    for program in programs:
        _connect(program, names, states)
    _check_no_overlap([lifted for program in programs for lifted in program.lifted])
    return states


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
    """Mark the paired outputs, and return each state's initial value: zeros, with length 0 on every dynamic axis."""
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


def _chosen_names(program: Imported) -> Mapping[str, str]:
    given = program.request.state_names
    written = [lifted.name for lifted in program.lifted if lifted.final]
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        return dict(zip(written, program.names.choose("state_names", given, written), strict=True))
    known = [lifted.name for lifted in program.lifted]
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"state_names has {unknown[0]!r}, which is no buffer; the program writes to {written}")
    return given


def _check_sharing(name: str, start_equal: bool, asked_for: bool) -> None:
    if not asked_for:
        raise UsageError(
            f"two entry points write to different tensors that are both named {name!r}; "
            "use state_names to give them one name, which shares the state, or two"
        )
    if not start_equal:
        raise UsageError(f"the buffers that share the state {name!r} differ in type or initial value")


def _connect(program: Imported, names: Mapping[Hashable, str], states: Mapping[str, Constant]) -> None:
    entry, graph = program.entry, program.entry.graph
    taken = {*entry.input_names, *entry.output_names}
    used = [one for one in program.lifted if (one.final or one.initial.users) and memory_key(one.tensor) in names]
    graph.set_results([*graph.results, *(lifted.final for lifted in used if lifted.final)])
    for lifted in used:
        name = lifted.state = names[memory_key(lifted.tensor)]
        if Stored(lifted.constant.tensor()) != states[name]:
            raise UsageError(f"the entry points that share the state {name!r} have weights that differ in its value")
        if name in taken:
            raise UsageError(f"the state {name!r} has the name of an input or output; rename it with state_names")
        taken.add(name)
        if lifted.final:
            assert lifted.initial.op is not None
            entry.outputs.append(update_output(program.names, name, lifted.final, lifted.initial.op.origins[0]))
            taken.add(entry.outputs[-1].name)
        lifted.initial.redirect_users(graph.add_argument(lifted.initial.type, name))


def _check_no_overlap(tensors: Sequence[LiftedTensor]) -> None:
    used = [one for one in tensors if (one.final or one.initial.users) and address_range(one.tensor)]
    around: list[LiftedTensor] = []
    for one in sorted(used, key=lambda one: one.tensor.data_ptr()):
        around = [earlier for earlier in around if address_range(earlier.tensor).stop > one.tensor.data_ptr()]
        for earlier in around:
            written, other = (earlier, one) if earlier.final else (one, earlier)
            if written.final and memory_key(other.tensor) != memory_key(written.tensor):
                raise ConversionError(
                    f"the model writes to {written.name!r}, which shares memory with {other.name!r}; "
                    "keep one buffer and take the view inside forward"
                )
        around.append(one)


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
