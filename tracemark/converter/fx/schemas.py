"""Reads an operator's schema: its arguments, what it writes, and its twin that writes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tracemark.converter.fx.torch_private import OpOverload, can_decompose, operator_name, schema_of

aten: Any = torch.ops.aten

# Where and how a tensor is stored does not change its value.
_STORAGE_OPTIONS = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    default: Any
    keyword_only: bool
    is_written: bool
    is_out: bool


@cache
def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(one.name, _default(one), one.kwarg_only, bool(one.alias_info and one.alias_info.is_write), one.is_out)
        for one in schema_of(op).arguments
    )


def _default(argument: torch.Argument) -> Any:
    # A schema gives a default dtype as its number. The only one in use is int64, as in `randperm`.
    is_dtype = "ScalarType" in str(argument.real_type) and argument.default_value is not None
    return torch.int64 if is_dtype else argument.default_value


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by name, in the schema's order, with the defaults filled in."""
    return {
        one.name: args[index] if index < len(args) else kwargs.get(one.name, one.default)
        for index, one in enumerate(parameters(op))
    }


def lowering_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return what a lowering gets: all arguments but the storage options, by position unless keyword-only."""
    positional, keywords = _lowered_parameters(op)
    count = len(args)
    return (
        [args[index] if index < count else kwargs.get(one.name, one.default) for index, one in positional],
        {one.name: args[index] if index < count else kwargs.get(one.name, one.default) for index, one in keywords},
    )


@cache
def _lowered_parameters(op: OpOverload) -> tuple[list[tuple[int, Parameter]], list[tuple[int, Parameter]]]:
    kept = [(index, one) for index, one in enumerate(parameters(op)) if one.name not in _STORAGE_OPTIONS]
    return [pair for pair in kept if not pair[1].keyword_only], [pair for pair in kept if pair[1].keyword_only]


@cache
def has_out(op: OpOverload) -> bool:
    return any(one.is_out for one in parameters(op))


@cache
def written_parameters(op: OpOverload) -> tuple[str, ...]:
    """Name the arguments whose elements the op changes. `unsqueeze_` and the like change only how they are viewed."""
    return () if changes_view_in_place(op) else tuple(one.name for one in parameters(op) if one.is_written)


@cache
def writes_on_the_side(op: OpOverload) -> bool:
    """Return whether the op's results are new tensors although it writes to arguments, as batch norm's are."""
    results = schema_of(op).returns
    return schema_of(op).is_mutable and bool(results) and not any(one.alias_info for one in results)


@cache
def changes_view_in_place(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags or op is torch.ops.aten.requires_grad_.default


def changes_shape_in_place(target: object) -> bool:
    is_tagged = isinstance(target, OpOverload) and torch.Tag.inplace_view in target.tags
    return is_tagged and target is not torch.ops.aten.detach_.default


@cache
def is_composite(op: OpOverload) -> bool:
    """Return whether torch defines the op in terms of others, so that its schema does not settle what it aliases."""
    return can_decompose(op)


@cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """Find the op that computes the same without writing: `add` for `add_` and for `add(..., out=)`."""
    name = operator_name(op)
    name = f"__{name[3:]}" if name.startswith("__i") and name.endswith("__") else name.removesuffix("_")
    namespace = getattr(torch.ops, op.namespace)

    def inputs(one: OpOverload) -> list[str]:
        kept = (argument for argument in schema_of(one).arguments if not argument.is_out)
        return [str(argument.type) for argument in kept if argument.name not in _STORAGE_OPTIONS]

    for packet in (getattr(namespace, candidate, None) for candidate in (name, f"{name}_functional")):
        for twin in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            if not schema_of(twin).is_mutable and inputs(twin) == inputs(op):
                return twin  # type: ignore[no-any-return]
    return None
