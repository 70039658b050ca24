"""Matches programs' weights with a checkpoint's tensors by name, reading only to compare tied ones."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tracemark.checkpoints.rearranging import is_extra_state
from tracemark.converter.capture.meta_weights import META_ADVICE, program_tensors
from tracemark.converter.exported_graphs import placeholders
from tracemark.converter.mismatches import Mismatches
from tracemark.converter.offers import Weights, offer, opened
from tracemark.errors import ConversionError, UsageError
from tracemark.ir import TensorType
from tracemark.ir.constants import Constant, holds_data, memory_key

Bound = dict[str, Constant]
"""By the program's names for them."""


@dataclass(slots=True)
class _Slot:
    """One tensor of a program, under all its names."""

    names: list[str]
    type: TensorType
    has_data: bool
    memory: range
    """The addresses that it spans."""
    is_saved: bool = False
    """Whether a state dict has it, as it has no non-persistent buffer."""
    is_used: bool = False


def bind_weights(
    programs: Mapping[str, ExportedProgram], own: Mapping[str, Weights], shared: Weights | None
) -> dict[str, Bound]:
    """A key is unexpected if none of the entry points that were given those same weights has it."""
    if shared is not None and own.keys() == programs.keys():
        raise UsageError("every entry point has weights of its own, so those given to convert would go unused")
    groups: dict[Hashable, tuple[Weights, dict[str, list[_Slot]]]] = {}
    for name, program in programs.items():
        if (weights := own.get(name, shared)) is None:
            _check_has_data(_slots(program))
        else:
            identity = id(weights) if isinstance(weights, Mapping) else os.path.realpath(weights)
            groups.setdefault(identity, (weights, {}))[1][name] = _slots(program)
    bound: dict[str, Bound] = {name: {} for name in programs}
    problems = []
    for weights, entries in groups.values():
        tensors, mismatches = opened(weights), Mismatches()
        bound |= {name: _bind(slots, tensors, mismatches) for name, slots in entries.items()}
        known = {name for slots in entries.values() for slot in slots for name in slot.names}
        mismatches.unexpected = [str(key) for key in tensors if key not in known and not is_extra_state(str(key))]
        if mismatches:
            source = "the weights" if isinstance(weights, Mapping) else f"the weights in {os.fspath(weights)}"
            problems.append(mismatches.describe(source + f" for {', '.join(entries)}" * (len(entries) < len(programs))))
    if problems:
        raise ConversionError("\n\n".join(problems))
    return bound


def _slots(program: ExportedProgram) -> list[_Slot]:
    nodes = {spec.target: node for node, spec in placeholders(program).items() if spec.kind != InputKind.USER_INPUT}
    written = {spec.target for spec in program.graph_signature.output_specs}
    slots: dict[Hashable, _Slot] = {}
    tensors = program_tensors(program)
    for name in dict.fromkeys([*(name for name in nodes if name in tensors), *tensors]):
        tensor, node = tensors[name], nodes.get(name)
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            continue
        # Loading a saved program can give a meta tensor the dtype of another.
        type = TensorType.of(node.meta["val"] if node and not holds_data(tensor) else tensor)
        slot = _Slot([], type, holds_data(tensor), _addresses(tensor))
        slot = slots.setdefault(memory_key(tensor) if tensor.numel() else name, slot)
        slot.names.append(name)
        slot.is_saved |= name in program.state_dict
        slot.is_used |= bool(node and node.users) or name in written
    return list(slots.values())


def _bind(slots: Sequence[_Slot], tensors: Mapping[str, Any], mismatches: Mismatches) -> Bound:
    bound: Bound = {}
    for slot in (slot for slot in slots if slot.is_saved or not slot.has_data):
        offers = [offer(tensors, name) for name in slot.names if name in tensors]
        wrong = [one for one in offers if one.type.shape != slot.type.shape or not one.casts_to(slot.type.dtype)]
        mismatches.mistyped |= {one.key: (one.type, slot.type) for one in wrong}
        if offers and not wrong:
            first, *others = offers
            mismatches.untied |= {(first.key, other.key): None for other in others if not first.equals(other)}
            bound |= dict.fromkeys(slot.names, first.constant(slot.type.dtype, slot.names[0]))
        elif not offers and slot.is_used and slot.is_saved:
            mismatches.missing[slot.names[0]] = slot.type
        elif not offers:
            _check_has_data([slot])
    _check_no_stale_views(slots, bound)
    return bound


def _addresses(tensor: torch.Tensor) -> range:
    if not holds_data(tensor) or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _check_no_stale_views(slots: Sequence[_Slot], bound: Bound) -> None:
    """`load_state_dict` would change a view of a weight too, but binding would leave it with the module's values."""
    replaced = [slot for slot in slots if slot.names[0] in bound]
    for view in (slot for slot in slots if slot.is_used and slot.names[0] not in bound):
        for weight in replaced:
            if max(view.memory.start, weight.memory.start) < min(view.memory.stop, weight.memory.stop):
                raise ConversionError(
                    f"{view.names[0]!r} shares memory with {weight.names[0]!r}, which the given weights replace; "
                    "take the view in forward"
                )


def _check_has_data(slots: Sequence[_Slot]) -> None:
    empty = [slot for slot in slots if slot.is_used and not slot.has_data]
    if saved := [slot.names[0] for slot in empty if slot.is_saved]:
        raise ConversionError(
            f"the weight {saved[0]!r} holds no dense data; give a checkpoint as weights= or --weights, "
            "or load the model's weights before exporting"
        )
    if empty:
        raise ConversionError(f"{empty[0].names[0]!r} is on the meta device, and no checkpoint saves it; {META_ADVICE}")
