"""Nested tensors of the jagged layout, which hold rows of unequal length one after another.

While a model is traced, a stand-in keeps the two ordinary tensors behind one: its values and the offsets of its rows.
Most layers treat each position alone, and so apply to the values as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, partialmethod, reduce
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from tracemark.converter.capture.substitutes.creation import stacked
from tracemark.converter.capture.substitutes.dynamic_numbers import Size, aligned, read
from tracemark.converter.capture.substitutes.table import patches, refuse
from tracemark.converter.fx.torch_private import assert_async, check, tree_leaves, tree_map_only

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "exp", "log", "log1p", "sqrt", "rsqrt", "square", "sin", "cos"),
    *("clamp", "maximum", "minimum", "where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge"),
    *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "sigmoid", "tanh", "softplus", "hardtanh"),
    *("dropout", "clone", "contiguous", "detach", "to", "float", "double", "half", "bfloat16", "long"),
}
_ON_FEATURES = {"linear", "layer_norm", "rms_norm", "embedding", "matmul"}
"""The functions that work on the last axes of their first argument, with weights that have no batch."""
_ALONG_AN_AXIS = {"sum", "mean", "amax", "amin", "softmax", "log_softmax"}
_OPERATORS = {
    **{
        f"__{name}__": name
        for name in ("add", "sub", "mul", "pow", "neg", "matmul", "lt", "le", "gt", "ge", "eq", "ne")
    },
    "__radd__": "add",
    "__rsub__": "sub",
    "__rmul__": "mul",
    "__rpow__": "pow",
    **dict.fromkeys(("__truediv__", "__rtruediv__", "__rdiv__"), "div"),
}


def _refuse(what: str) -> NoReturn:
    refuse(f"{what} cannot be converted. Use it on `values()`, or on `to_padded_tensor(0.0)` with a mask")


@dataclass(frozen=True, eq=False)
class _Jagged:
    """Stands for a nested tensor of the shape `[batch, ragged, ...]`."""

    flat: Tensor
    edges: Tensor
    longest: Size
    """The length that rows are padded to. Unless eager has been told better, that is the number of values."""

    is_nested = True
    layout = torch.jagged

    def values(self) -> Tensor:
        return self.flat

    def offsets(self) -> Tensor:
        return self.edges

    def dim(self) -> int:
        return self.flat.ndim + 1

    ndim = property(dim)

    def size(self, dim: int | None = None) -> Size:
        if dim is None or dim % self.ndim == 1:
            _refuse("asking for the ragged size of a nested tensor")
        return self.flat.shape[dim % self.ndim - 1] if dim % self.ndim else self.edges.shape[0] - 1

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        if dim:
            _refuse("unbinding a nested tensor along this axis")
        edges = self.edges.tolist()
        return tuple(self.flat[start:stop] for start, stop in pairwise(edges))

    def to_padded_tensor(self, padding: float, output_size: Sequence[Size] | None = None) -> Tensor:
        longest = self.longest if output_size is None else output_size[1]
        check(longest >= 0)
        positions = self.edges[:-1, None] + torch.arange(longest, device=self.edges.device)
        filled = torch.cat([self.flat, self.flat.new_full((1, *self.flat.shape[1:]), padding)])
        return filled[torch.where(positions < self.edges[1:, None], positions, self.flat.shape[0])]

    def _along(self, name: str, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        """Reduce or normalise along the ragged axis or a later one."""
        if not isinstance(dim, int) or dim % self.ndim == 0 or options.get("dtype"):
            _refuse(f"`{name}` of a nested tensor with these arguments")
        axis, function = dim % self.ndim - 1, getattr(torch, name)
        if axis:
            return replace(self, flat=function(self.flat, axis, *[keepdim] * ("softmax" not in name)))
        if name not in ("sum", "mean"):
            _refuse(f"`{name}` along the ragged axis of a nested tensor")
        longest = torch.sym_min(read(self.edges.diff().max()), self.longest)
        result = self.to_padded_tensor(0, (-1, longest)).sum(1)
        result = result / aligned(self.edges.diff(), result, 0) if name == "mean" else result
        return result.unsqueeze(1) if keepdim else result

    def _on_values(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> "_Jagged":
        def fits(one: Any) -> bool:
            if isinstance(one, _Jagged):
                return one.edges is self.edges and one.ndim == self.ndim and (name in _ELEMENTWISE or one is args[0])
            # Any other tensor must stay clear of the batch and the ragged axis.
            return not isinstance(one, Tensor) or one.ndim < (3 if name in _ON_FEATURES else self.flat.ndim)

        if not all(map(fits, tree_leaves((args, kwargs)))) or (name in _ON_FEATURES - {"embedding"} and self.ndim < 3):
            _refuse(f"`{name}` of a nested tensor with these arguments")
        args, kwargs = tree_map_only(_Jagged, _Jagged.values, (args, kwargs))
        return replace(self, flat=function(*args, **kwargs))

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = _OPERATORS.get(function.__name__, function.__name__)
        if name in _ALONG_AN_AXIS:
            return self._along(name, *args[1:], **kwargs)
        if name not in _ELEMENTWISE | _ON_FEATURES:
            _refuse(f"`{name}` of a nested tensor")
        return self._on_values(function, name, args, kwargs)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(Tensor, name), self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.flat, name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'NestedTensor' object has no attribute {name!r}")
        if not callable(getattr(Tensor, name)):
            _refuse(f"`{name}` of a nested tensor")
        return partial(self._method, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = next(one for one in tree_leaves((args, kwargs)) if isinstance(one, _Jagged))
        return first._call(function, *args, **kwargs)


for _name in _OPERATORS:
    setattr(_Jagged, _name, partialmethod(_Jagged._method, _name))


@patches(torch.nested, "nested_tensor_from_jagged")
def from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Any:
    if offsets is None and lengths is not None:
        offsets, lengths = functional.pad(lengths.cumsum(0), (1, 0)), None
    if offsets is None:
        return NotImplemented
    if lengths is not None or jagged_dim not in (None, 1):
        refuse(
            "a nested tensor with gaps between its rows, or with another ragged axis than 1, cannot be converted. "
            "Give it values whose first axis holds the rows one after another, and their offsets"
        )
    assert_async((offsets.diff() >= 0).all(), "the offsets of a nested tensor must not decrease")
    return _Jagged(values, offsets, values.shape[0] if max_seqlen is None else max_seqlen)


def _from_rows(rows: Any, dtype: torch.dtype | None = None, device: Any = None, layout: Any = None, **_: Any) -> Any:
    if layout != torch.jagged or not isinstance(rows, Sequence) or not all(map(torch.is_tensor, rows)):
        return NotImplemented
    lengths, values = [one.shape[0] for one in rows], torch.cat(list(rows)).to(dtype)
    return from_jagged(values, lengths=stacked(lengths, torch.int64), max_seqlen=reduce(torch.sym_max, lengths))


patches(torch.nested, "nested_tensor", "as_nested_tensor")(_from_rows)


@patches(torch.nested, "to_padded_tensor")
def to_padded_tensor(input: Any, padding: float, output_size: Sequence[Size] | None = None) -> Any:
    return input.to_padded_tensor(padding, output_size) if isinstance(input, _Jagged) else NotImplemented
