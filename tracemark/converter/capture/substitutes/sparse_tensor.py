"""What a model is given for a sparse tensor while it is traced: its indices and values, as ordinary tensors.

A graph cannot hold a sparse tensor, and torch fixes the sizes of one that it traces.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from tracemark.converter.capture.substitutes.table import refuse
from tracemark.converter.fx.torch_private import DisableTorchFunction, disable_current_modes

_ADVICE = "call `to_dense()` on it first, or work on its indices and values"


def refuse_use(what: str) -> NoReturn:
    refuse(f"{what} cannot be converted for a sparse tensor; {_ADVICE}")


@dataclass(frozen=True, eq=False, repr=False)
class SparseTensor:
    """A tensor that holds the sum of `entries` at `positions`, which has a row for each axis, and zeros elsewhere.

    Its methods are those of `torch.Tensor`. Repeated positions are merged only if the model reads them, since sums and
    products do not need that, and the number that remains depends on the data.
    """

    positions: Tensor
    entries: Tensor
    shape: torch.Size
    layout: torch.layout = torch.sparse_coo
    coalesced: bool = False
    """Whether eager's tensor has each position once, in order."""
    merged: bool = False
    """Whether `positions` has."""

    FUNCTIONS: ClassVar[dict[object, Callable[..., Any]]] = {}
    """The torch functions that take sparse tensors, other than those that are named as one of the methods."""

    requires_grad: ClassVar = False

    @staticmethod
    def of(tensor: Tensor) -> "SparseTensor":
        """Take a real sparse tensor apart, unseen by the tracer."""
        with DisableTorchFunction(), disable_current_modes():
            coo = tensor.detach().to_sparse_coo()
            if coo.dense_dim():
                refuse_use("a dense axis")
            merged = coo.is_coalesced() and tensor.layout in (torch.sparse_coo, torch.sparse_csr)
            return SparseTensor(coo._indices(), coo._values(), coo.shape, tensor.layout, coo.is_coalesced(), merged)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func in cls.FUNCTIONS:
            return cls.FUNCTIONS[func](*args, **(kwargs or {}))
        if args and isinstance(args[0], cls) and hasattr(cls, name):
            return getattr(cls, name)(*args, **(kwargs or {}))
        refuse_use(f"`{name}`")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a sparse tensor has no `{name}` while it is converted; {_ADVICE}")
        return lambda *args, **kwargs: refuse_use(f"`{name}`")

    # What it is.

    @property
    def dtype(self) -> torch.dtype:
        return self.entries.dtype

    @property
    def device(self) -> torch.device:
        return self.entries.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_sparse(self) -> bool:
        return self.layout == torch.sparse_coo

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_coalesced(self) -> bool:
        return self.coalesced

    # What it holds.

    @cached_property
    def _stored(self) -> tuple[Tensor, Tensor]:
        """The indices and values of eager's tensor."""
        if self.layout not in (torch.sparse_coo, torch.sparse_csr):
            refuse_use(f"reading what the layout {self.layout} stores")
        if self.merged or not self.coalesced:
            return self.positions, self.entries
        distinct, places = self._flat_positions().unique(return_inverse=True)
        positions = []
        remaining = distinct
        for size in reversed(self.shape):
            positions.append(remaining % size)
            remaining = remaining // size
        totals = torch.zeros_like(distinct, dtype=self.dtype).index_add(0, places, self.entries)
        return torch.stack(positions[::-1]), totals

    def _flat_positions(self) -> Tensor:
        flat = self.positions[0]
        for axis, size in enumerate(self.shape[1:], 1):
            flat = flat * size + self.positions[axis]
        return flat

    def indices(self) -> Tensor:
        return self._stored[0]

    def values(self) -> Tensor:
        return self._stored[1]

    _indices, _values = indices, values

    def to_dense(self) -> Tensor:
        return self.entries.new_zeros(self.shape).index_put(self.positions.unbind(), self.entries, accumulate=True)

    # Other forms of it.

    def coalesce(self) -> "SparseTensor":
        return self if self.coalesced else replace(self, coalesced=True)

    def to_sparse_coo(self) -> "SparseTensor":
        return replace(self, layout=torch.sparse_coo)

    def to_sparse_csr(self) -> "SparseTensor":
        return replace(self, layout=torch.sparse_csr, coalesced=True)

    def detach(self) -> "SparseTensor":
        return self

    to_sparse, clone, cpu = to_sparse_coo, detach, detach

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        return replace(self, entries=self.entries.to(*args, **kwargs))

    def float(self) -> "SparseTensor":
        return self.to(torch.float32)

    def double(self) -> "SparseTensor":
        return self.to(torch.float64)

    def transpose(self, dim0: int, dim1: int) -> "SparseTensor":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        layouts = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}
        if order == sorted(order):
            return self
        # The transpose of a coalesced tensor still has each position once, but no longer in order.
        positions, entries = self._stored if self.is_sparse and self.coalesced else (self.positions, self.entries)
        shape = torch.Size([self.shape[axis] for axis in order])
        turned = torch.stack([positions[axis] for axis in order])
        return SparseTensor(turned, entries, shape, layouts.get(self.layout, self.layout), not self.is_sparse)

    def t(self) -> "SparseTensor":
        return self.transpose(0, -1)

    T = mT = property(lambda self: self.transpose(-2, -1))

    # Arithmetic.

    def _gathered(self, other: Any) -> Any:
        """Return a number as it is, or a dense tensor's element at each position."""
        if isinstance(other, SparseTensor):
            refuse_use("an elementwise product with another one")
        if not isinstance(other, Tensor) or other.ndim == 0:
            return other
        return other.expand(self.shape)[self.positions.unbind()]

    def mul(self, other: Any) -> "SparseTensor":
        return replace(self, entries=self.entries * self._gathered(other))

    def div(self, other: Any) -> "SparseTensor":
        return replace(self, entries=self.entries / self._gathered(other))

    def neg(self) -> "SparseTensor":
        return replace(self, entries=-self.entries)

    def add(self, other: Any) -> "SparseTensor":
        if not isinstance(other, SparseTensor):
            refuse_use("a sum with a dense tensor")
        positions, entries = torch.cat([self.positions, other.positions], 1), torch.cat([self.entries, other.entries])
        return SparseTensor(positions, entries, self.shape, self.layout, self.coalesced and other.coalesced)

    def sub(self, other: Any) -> "SparseTensor":
        return self.add(-other)

    def sum(self, dim: int | Sequence[int] | None = None) -> "SparseTensor | Tensor":
        summed = range(self.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        kept = sorted(set(range(self.ndim)) - {axis % self.ndim for axis in summed})
        if dim is None:
            return self.entries.sum()
        if not kept:
            refuse_use("a sum over a list of all its axes")
        positions = torch.stack([self.positions[axis] for axis in kept])
        return SparseTensor(positions, self.entries, torch.Size([self.shape[axis] for axis in kept]), coalesced=True)

    def matmul(self, other: Any) -> Any:
        return torch.matmul(self, other)  # type: ignore[arg-type]

    def __rmatmul__(self, other: Any) -> Any:
        return torch.matmul(other, self)  # type: ignore[arg-type]

    __matmul__ = mm = mv = bmm = matmul
    __mul__ = __rmul__ = mul
    __truediv__, __neg__, __add__, __sub__ = div, neg, add, sub
