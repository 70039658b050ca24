"""How users say which ops must fall back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch

from tracemark.debuginfo.locations import Origin
from tracemark.errors import UsageError
from tracemark.ir import Op, SymDim, TensorType
from tracemark.ir.definition import DEFINITIONS
from tracemark.ir.module import tensor_spec
from tracemark.ir.types import dtype_name
from tracemark.passes.partitioning.fallback import Fallback
from tracemark.passes.partitioning.names import suggestion
from tracemark.passes.target import Target
from tracemark.signatures.signature import TensorSpec


@dataclass(frozen=True, slots=True)
class OpSummary:
    """An IR op, as a function given for `unsupported` sees it. Its tensors have no names."""

    kind: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    attributes: Mapping[str, Any]
    """A dtype or a dynamic size is a string."""
    origins: tuple[Origin, ...]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]


@dataclass(frozen=True)
class ByCapability:
    """Ops that the target cannot run, even after decomposition, go to fallback parts.

    `unsupported` rules out more. It lists IR ops ("nonzero") and torch operators ("aten.cumsum"), or is a function
    that takes an `OpSummary` and returns true, or a reason. Fewer than `min_ops` ops between fallbacks fall back too.
    """

    target: str = "standard"
    _: KW_ONLY
    unsupported: Collection[str] | Callable[[OpSummary], object] = ()
    min_ops: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.target, str):
            raise UsageError(f"target takes a name, not {self.target!r}; give ops or a function as unsupported")
        if not isinstance(self.min_ops, int) or self.min_ops < 1:
            raise UsageError(f"min_ops must be a positive int, not {self.min_ops!r}")
        if callable(self.unsupported):
            return
        if isinstance(self.unsupported, str) or not isinstance(self.unsupported, Collection):
            raise UsageError(f"unsupported takes a list of ops or a function, not {self.unsupported!r}")
        for kind in map(str, self.unsupported):
            if "." not in kind and kind not in DEFINITIONS:
                advice = suggestion(kind.lower(), DEFINITIONS) or "; a torch operator is written as in 'aten.cumsum'"
                raise UsageError(f"there is no IR op named {kind!r}{advice}")


def as_fallback(asked: ByCapability, target: Target) -> Fallback:
    """The back ends lie above the passes, so it is the caller who looks up the target's name."""
    if callable(asked.unsupported):
        return Fallback(target, partial(_verdict, asked.unsupported), asked.min_ops)
    listed = sorted(map(str, asked.unsupported))
    return Fallback(target, partial(_first_listed, listed) if listed else None, asked.min_ops)


def _first_listed(listed: list[str], op: Op) -> str | None:
    names = [op.kind, *(origin.torch_op for origin in op.origins)]
    found = (one for one in listed if any(f"{name}.".startswith(f"{one}.") for name in names))
    return next((f"{one} was ruled out" for one in found), None)


def _verdict(is_unsupported: Callable[[OpSummary], object], op: Op) -> str | None:
    inputs, outputs = (tuple(tensor_spec("", one.type) for one in side) for side in (op.operands, op.results))
    attributes = {name: _plain(value) for name, value in op.attributes.items()}
    if verdict := is_unsupported(OpSummary(op.kind, inputs, outputs, attributes, op.origins)):
        return verdict if isinstance(verdict, str) else f"{op.kind} was ruled out"
    return None


def _plain(attribute: object) -> object:
    match attribute:
        case tuple():
            return tuple(map(_plain, attribute))
        case torch.dtype():
            return dtype_name(attribute)
        case SymDim() | TensorType():
            return str(attribute)
    return attribute
