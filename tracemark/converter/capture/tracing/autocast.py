"""Follows `torch.autocast` through a trace.

Autocast sits above the tracer, so most of its casts arrive as ordinary operators. Two things do not: that a region
turns it off, and what it does inside a composite operator such as `einsum`, which the tracer keeps whole.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from tracemark.converter.capture.tracing.fakes import decomposing_as_eager
from tracemark.converter.capture.tracing.layouts import SYMBOLIC
from tracemark.converter.fx.schemas import is_composite
from tracemark.converter.fx.torch_private import (
    FakeTensorMode,
    OpOverload,
    has_kernel_for_dispatch_key,
    schema_of,
    tree_leaves,
)
from tracemark.converter.shapes.input_sizes import TRACING_LOWER_BOUND, example_size

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


class Autocast:
    """The state of autocast at the model's latest call of a torch function. An operator cannot read it for itself."""

    def __init__(self) -> None:
        self.is_turned_off = False
        """Whether the model is inside `torch.autocast(enabled=False)`, by which it asks for float32."""
        self._dtypes: dict[str, torch.dtype] = {}
        self._outer_depth = _depth()

    def observe(self) -> None:
        self._dtypes = {one: torch.get_autocast_dtype(one) for one in _KEYS if torch.is_autocast_enabled(one)}
        self.is_turned_off = not self._dtypes and _depth() > self._outer_depth

    def dtype_inside(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
        """Return the dtype that autocast gives the parts of a composite operator, if that changes its result."""
        if not self._dtypes or not is_composite(op) or not _gives_a_new_tensor(op):
            return None
        device = next((one.device.type for one in tree_leaves(args) if is_eligible(one)), "")
        if device not in self._dtypes or has_kernel_for_dispatch_key(op.name(), _KEYS[device]):
            return None
        with torch.autocast(device, self._dtypes[device], cache_enabled=False):
            dtype = _result_dtype(op, args, kwargs)
        return None if dtype == _result_dtype(op, args, kwargs) else dtype


def is_eligible(value: object) -> bool:
    """Return whether a value is one that autocast casts."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _gives_a_new_tensor(op: OpOverload) -> bool:
    return [(str(one.type), one.alias_info) for one in schema_of(op).returns] == [("Tensor", None)]


def _result_dtype(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
    """Run an operator on fake tensors of fixed sizes, so that nothing is assumed of the trace's. None is a failure."""

    def fixed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty([fixed(size) for size in value.shape], dtype=value.dtype, device=value.device)
        if isinstance(value, torch.SymInt) and (size := example_size(value)) is not None:
            return size
        return value.node.pytype(TRACING_LOWER_BOUND) if isinstance(value, SYMBOLIC) else value

    with FakeTensorMode(), decomposing_as_eager(op):
        fixed_args, fixed_kwargs = map_aggregate((tuple(args), dict(kwargs)), fixed)
        try:
            return op(*fixed_args, **fixed_kwargs).dtype  # type: ignore[no-any-return]
        except (RuntimeError, AssertionError):
            return None
