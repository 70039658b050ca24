"""Binds a program's weights by name to the tensors of a checkpoint or a mapping, and reports all that does not fit.

Binding reads a checkpoint's data only to compare weights that the model ties. The rest waits until it is needed.
"""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from heapq import nlargest
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tracemark.checkpoints import Checkpoint, open_checkpoint
from tracemark.checkpoints.checkpoint import lazy_tensor
from tracemark.checkpoints.rearranging import is_extra_state
from tracemark.converter.capture.meta_weights import META_ADVICE, program_tensors
from tracemark.converter.fx.arrays import address_range
from tracemark.converter.fx.graphs import placeholders
from tracemark.converter.weight_checksums import changed_weight_error
from tracemark.errors import ConversionError, UsageError
from tracemark.ir import TensorType
from tracemark.ir.constants import Constant, Deferred, checksum, empty_tensor, holds_data, memory_key, same_bytes
from tracemark.ir.types import dtype_name
from tracemark.support.files import PathLike

Weights: TypeAlias = PathLike | Mapping[str, Any]

_MOST_MATCHED = 500
_SHORTLIST = 8

Bound = dict[str, Constant]
"""The constants that replace a program's weights, by the program's names for them."""


def bind_weights(
    programs: Mapping[str, ExportedProgram], own: Mapping[str, Weights], shared: Weights | None
) -> dict[str, Bound]:
    """Return the constants that replace each entry point's weights, taken from its `own` or else the `shared` ones.

    A key is reported as unexpected only if none of the entry points that were given those same weights has it.
    """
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
        tensors = weights if isinstance(weights, Mapping) else open_checkpoint(weights)
        mismatches = _Mismatches()
        bound |= {name: _bind(slots, tensors, mismatches) for name, slots in entries.items()}
        known = {name for slots in entries.values() for slot in slots for name in slot.names}
        mismatches.unexpected = [str(key) for key in tensors if key not in known and not is_extra_state(str(key))]
        if mismatches:
            source = "the weights" if isinstance(weights, Mapping) else f"the weights in {os.fspath(weights)}"
            problems.append(mismatches.describe(source + f" for {', '.join(entries)}" * (len(entries) < len(programs))))
    if problems:
        raise ConversionError("\n\n".join(problems))
    return bound


def checked_weights(weights: Weights | None) -> Weights | None:
    if not isinstance(weights, str | os.PathLike | Mapping | None):
        raise UsageError(f"weights takes a path or a mapping of tensors, not {type(weights).__name__}")
    return weights


@dataclass(slots=True)
class _Slot:
    """One tensor of a program, under all its names."""

    names: list[str]
    type: TensorType
    has_data: bool
    memory: range
    """The addresses that the tensor spans."""
    is_saved: bool = False
    """Whether a state dict has the tensor, which is not so for a non-persistent buffer."""
    is_used: bool = False


def _slots(program: ExportedProgram) -> list[_Slot]:
    nodes = {spec.target: node for node, spec in placeholders(program).items() if spec.kind != InputKind.USER_INPUT}
    written = {spec.target for spec in program.graph_signature.output_specs}
    slots: dict[Hashable, _Slot] = {}
    tensors = program_tensors(program)
    for name in dict.fromkeys([*(name for name in nodes if name in tensors), *tensors]):
        tensor, node = tensors[name], nodes.get(name)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            continue
        # Loading a saved program can give a meta tensor the dtype of another.
        type = TensorType.of(node.meta["val"] if node and not holds_data(tensor) else tensor)
        slot = _Slot([], type, holds_data(tensor), address_range(tensor))
        slot = slots.setdefault(memory_key(tensor) if tensor.numel() else name, slot)
        slot.names.append(name)
        slot.is_saved |= name in program.state_dict
        slot.is_used |= bool(node and node.users) or name in written
    return list(slots.values())


def _check_has_data(slots: Sequence[_Slot]) -> None:
    empty = [slot for slot in slots if slot.is_used and not slot.has_data]
    if saved := [slot.names[0] for slot in empty if slot.is_saved]:
        raise ConversionError(
            f"the weight {saved[0]!r} holds no dense data; give a checkpoint as weights= or --weights, "
            "or load the model's weights before exporting"
        )
    if empty:
        raise ConversionError(f"{empty[0].names[0]!r} is on the meta device, and no checkpoint saves it; {META_ADVICE}")


@dataclass
class _Mismatches:
    """All that keeps a checkpoint from fitting a model, collected for one error message."""

    missing: dict[str, TensorType] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)
    mistyped: dict[str, tuple[TensorType, TensorType]] = field(default_factory=dict)
    """The checkpoint's type and the model's."""
    untied: dict[tuple[str, str], None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mistyped or self.untied)

    def describe(self, source: str) -> str:
        near = _near_matches(self.missing, self.unexpected)
        sections = {
            "missing": [
                f"{name}: {type}" + (f"; nearest is {near[name]}" if name in near else "")
                for name, type in self.missing.items()
            ],
            "unexpected": self.unexpected,
            "of the wrong shape or kind": [
                f"{key}: {found}, where the model has {wanted}" for key, (found, wanted) in self.mistyped.items()
            ],
            "tied in the model, but different": [f"{first} and {second}" for first, second in self.untied],
        }
        lines = [f"{source} do not fit the model"]
        for title, items in sections.items():
            lines += ["", f"{len(items)} {title}:", *(f"  {item}" for item in items)] if items else []
        if advice := self._advice(near):
            lines += ["", advice]
        return "\n".join(lines)

    def _advice(self, near: Mapping[str, str]) -> str:
        for (old, new), count in Counter(_prefixes(key, name) for name, key in near.items()).most_common(1):
            if count > max(1, len(near) // 2):
                return f"rename_prefix({old!r}, {new!r}), or --rename {old}={new}, would match most of them"
        if self.unexpected and not self.missing:
            return "leave out what the model does not need with keys= or drop(), or with --key or --drop"
        return ""


def _near_matches(names: Iterable[str], keys: list[str]) -> dict[str, str]:
    """Find the key nearest to each name. Comparing letters is slow, so shared words draw up a shortlist first."""
    words = {key: _words(key) for key in keys}
    near = {}
    for name in islice(names, _MOST_MATCHED):
        ours = _words(name)
        overlap = {key: len(ours & theirs) / len(ours | theirs) for key, theirs in words.items()}
        shortlist = nlargest(_SHORTLIST, overlap, key=overlap.__getitem__)
        prefixed = [key for key in shortlist if key.endswith(f".{name}") or name.endswith(f".{key}")]
        if matches := prefixed or get_close_matches(name, shortlist, n=1):
            near[name] = matches[0]
    return near


def _words(key: str) -> set[str]:
    return set(re.split(r"[._]", key))


def _prefixes(key: str, name: str) -> tuple[str, str]:
    """Return the key and the name without the components that both end in."""
    old, new = key.split("."), name.split(".")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    return ".".join(old), ".".join(new)


def _bind(slots: Sequence[_Slot], tensors: Mapping[str, Any], mismatches: _Mismatches) -> Bound:
    bound: Bound = {}
    for slot in (slot for slot in slots if slot.is_saved or not slot.has_data):
        given = [_given_tensor(tensors, name) for name in slot.names if name in tensors]
        wrong = [one for one in given if one.type.shape != slot.type.shape or not one.casts_to(slot.type.dtype)]
        mismatches.mistyped |= {one.key: (one.type, slot.type) for one in wrong}
        if given and not wrong:
            first, *others = given
            mismatches.untied |= {(first.key, other.key): None for other in others if not first.equals(other)}
            bound |= dict.fromkeys(slot.names, first.constant(slot.type.dtype, slot.names[0]))
        elif not given and slot.is_used and slot.is_saved:
            mismatches.missing[slot.names[0]] = slot.type
        elif not given:
            _check_has_data([slot])
    _check_no_stale_views(slots, bound)
    return bound


def _check_no_stale_views(slots: Sequence[_Slot], bound: Bound) -> None:
    """Refuse a view of a replaced weight. `load_state_dict` would change it, but binding would leave it as it is."""
    replaced = [slot for slot in slots if slot.names[0] in bound]
    for view in (slot for slot in slots if slot.is_used and slot.names[0] not in bound):
        for weight in replaced:
            if max(view.memory.start, weight.memory.start) < min(view.memory.stop, weight.memory.stop):
                raise ConversionError(
                    f"{view.names[0]!r} shares memory with {weight.names[0]!r}, which the given weights replace; "
                    "take the view in forward"
                )


@dataclass(frozen=True, slots=True)
class _GivenTensor:
    """A tensor that the user gave as a weight, whose data is read on demand."""

    key: str
    type: TensorType
    identity: Hashable
    """A key that is equal only for tensors with equal bytes."""
    read: Callable[[], Tensor]

    def equals(self, other: "_GivenTensor") -> bool:
        if self.identity == other.identity:
            return True
        ours, theirs = self.read(), other.read()
        wider = max(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        return same_bytes(ours.to(wider), theirs.to(wider))

    def casts_to(self, dtype: torch.dtype) -> bool:
        # Integers where floats are expected are quantised weights, which mean nothing without their scales.
        ours = self.type.dtype
        return (ours.is_floating_point, ours.is_complex) == (dtype.is_floating_point, dtype.is_complex)

    def constant(self, dtype: torch.dtype, name: str) -> Constant:
        return Deferred(self.type.with_dtype(dtype), name, self.identity, partial(self._read_as, dtype))

    def _read_as(self, dtype: torch.dtype) -> Tensor:
        tensor = self.read()
        if tensor.dtype == dtype:
            return tensor
        cast = empty_tensor(tensor.shape, dtype).copy_(tensor)
        if not _survives_cast(tensor, cast):
            raise ConversionError(
                f"the weight {self.key!r} has values that the model's {dtype_name(dtype)} cannot hold"
            )
        return cast


def _given_tensor(weights: Mapping[str, Any], key: str) -> _GivenTensor:
    """Describe the tensor under a key. A plain mapping is asked again for the data later, in case it is lazy too."""
    if isinstance(weights, ChainMap):
        return _given_tensor(next(one for one in weights.maps if key in one), key)
    if isinstance(weights, Checkpoint):
        tensor = lazy_tensor(weights, key)
        return _GivenTensor(key, TensorType(tensor.dtype, tensor.shape), tensor, partial(tensor.read, key))
    first = _look_up(weights, key)
    read = partial(_look_up_again, weights, key, _contents(first))
    return _GivenTensor(key, TensorType.of(first), (id(weights), key), read)


def _look_up(weights: Mapping[str, Any], key: str) -> Tensor:
    value = weights[key]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not (isinstance(value, Tensor) and holds_data(value) and value.layout == torch.strided) or value.is_quantized:
        raise UsageError(f"the weights hold no dense tensor with data under {key!r}")
    return value.detach().cpu()


def _look_up_again(weights: Mapping[str, Any], key: str, contents: Hashable) -> Tensor:
    # The mapping is the caller's, who may have changed it since the conversion read from it.
    if key not in weights or _contents(tensor := _look_up(weights, key)) != contents:
        raise changed_weight_error(key)
    return tensor


def _contents(tensor: Tensor) -> Hashable:
    return TensorType.of(tensor), tensor.stride(), checksum(tensor)


def _survives_cast(tensor: Tensor, cast: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return cast.to(torch.int64).equal(tensor.to(torch.int64))
    # Rounding is expected, and overflow is not. bfloat16 reaches as far as float32 but for its last step.
    limit = torch.finfo(cast.dtype).max
    if torch.finfo(tensor.dtype).max <= 2 * limit or not tensor.numel():
        return True
    return not (tensor.abs().nan_to_num_(0, 0) > limit).any()
