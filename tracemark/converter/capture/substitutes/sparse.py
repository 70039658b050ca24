"""The functions that make sparse tensors and multiply by them, as gathers and sums over their entries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tracemark.converter.capture.substitutes.sparse_tensor import SparseTensor, refuse_use
from tracemark.converter.capture.substitutes.table import substitutes
from tracemark.converter.fx.torch_private import sparse_sum

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _is_real_sparse(value: Any) -> bool:
    # Every product asks this, and the type rules out a fake tensor without a call into the tracer.
    return type(value) in (Tensor, nn.Parameter) and value.layout in _LAYOUTS


def _takes_sparse(*functions: object) -> Callable[[_Function], _Function]:
    """Register what functions do when an argument is sparse, be it a `SparseTensor` or a real one, such as a buffer."""

    def register(function: _Function) -> _Function:
        def substitute(*args: Any, **kwargs: Any) -> Any:
            if not any(map(_is_real_sparse, args)):
                return NotImplemented
            return function(*(SparseTensor.of(one) if _is_real_sparse(one) else one for one in args), **kwargs)

        SparseTensor.FUNCTIONS.update(dict.fromkeys(functions, function))
        substitutes(*functions)(substitute)
        return function

    return register


# Making sparse tensors.


def _values(values: Any, dtype: torch.dtype | None) -> Tensor:
    entries = torch.as_tensor(values, dtype=dtype)
    if entries.ndim != 1:
        refuse_use("a dense axis, or a batch in a compressed layout,")
    return entries


def _least_size(positions: Tensor) -> Any:
    size = torch.cat([positions + 1, positions.new_zeros(1)]).max().item()
    torch._check(size >= 0)
    return size


@substitutes(torch.sparse_coo_tensor)
def sparse_coo_tensor(
    indices: Any,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    is_coalesced: bool | None = None,
    **placement: Any,
) -> SparseTensor:
    if values is None:
        refuse_use("making it from a size alone")
    positions = torch.as_tensor(indices, dtype=torch.int64)
    shape = torch.Size([_least_size(row) for row in positions.unbind()] if size is None else size)
    return SparseTensor(positions, _values(values, dtype), shape, torch.sparse_coo, *[bool(is_coalesced)] * 2)


@substitutes(torch.sparse_csr_tensor)
def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    **placement: Any,
) -> SparseTensor:
    entries = _values(values, dtype)
    starts, columns = (torch.as_tensor(one, dtype=torch.int64) for one in (crow_indices, col_indices))
    # An entry's row is the number of rows that end at or before it.
    ends = starts[1:]
    rows = columns.new_zeros(columns.shape[0] + 1).index_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    shape = torch.Size((ends.shape[0], _least_size(columns)) if size is None else size)
    return SparseTensor(torch.stack([rows, columns]), entries, shape, torch.sparse_csr, coalesced=True, merged=True)


@substitutes(Tensor.to_sparse, Tensor.to_sparse_coo)
def to_sparse(x: Tensor, *dims: int, layout: torch.layout | None = None, **options: Any) -> Any:
    if dims not in ((), (x.ndim,)) or any(options.values()) or layout not in (None, torch.sparse_coo, torch.sparse_csr):
        refuse_use("a dense axis, or a layout other than COO and CSR,")
    if _is_real_sparse(x):
        return replace(SparseTensor.of(x), layout=layout or torch.sparse_coo)
    positions = x.nonzero().T
    return SparseTensor(positions, x[positions.unbind()], x.shape, layout or torch.sparse_coo, True, True)


@substitutes(Tensor.to_sparse_csr)
def to_sparse_csr(x: Tensor, dense_dim: int | None = None) -> Any:
    return to_sparse(x, dense_dim=dense_dim).to_sparse_csr()


# Products.


def _sparse_times_dense(matrix: SparseTensor, x: Tensor, reduce: str = "sum") -> Tensor:
    """Scale the row of `x` that each entry's column names, and combine it into the entry's row of the result."""
    if matrix.ndim == 3:
        # The matrices of a batch are the blocks along the diagonal of one large matrix.
        (count, height, width), (batch, rows, columns) = matrix.shape, matrix.positions.unbind()
        positions = torch.stack([batch * height + rows, batch * width + columns])
        blocks = SparseTensor(positions, matrix.entries, torch.Size((count * height, count * width)))
        return _sparse_times_dense(blocks, x.flatten(0, 1)).view(count, height, x.shape[-1])
    if matrix.ndim != 2:
        refuse_use(f"a product with {matrix.ndim} axes")
    axis = max(x.ndim - 2, 0)
    torch._check(matrix.shape[1] == x.shape[axis], lambda: "the shapes of the matrices do not fit")
    positions, entries = (matrix.positions, matrix.entries) if reduce == "sum" else (matrix.indices(), matrix.values())
    rows, columns = positions.unbind()
    terms = x.index_select(axis, columns) * (entries if x.ndim == 1 else entries[:, None])
    zeros = terms.new_zeros(*x.shape[:axis], matrix.shape[0], *x.shape[axis + 1 :])
    if reduce == "sum":
        return zeros.index_add(axis, rows, terms)
    kind = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return zeros.scatter_reduce(axis, rows[:, None].expand_as(terms), terms, kind, include_self=False)


@_takes_sparse(
    *(torch.matmul, torch.mm, torch.mv, torch.bmm, torch.spmm, torch.dsmm, torch.sparse.mm),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.mv, Tensor.bmm),
)
def product(left: Any, right: Any, reduce: str = "sum") -> Tensor:
    if not isinstance(right, SparseTensor):
        return _sparse_times_dense(left, right, reduce)
    if isinstance(left, SparseTensor):
        refuse_use("a product with another one")
    turned = SparseTensor(right.positions.flip(0), right.entries, right.shape[::-1])
    if right.ndim != 2:
        refuse_use("a product of a dense tensor with a batch")
    return _sparse_times_dense(turned, left) if left.ndim == 1 else _sparse_times_dense(turned, left.mT).mT.contiguous()


@_takes_sparse(torch.addmm, torch.addmv, torch.sparse.addmm, Tensor.addmm, Tensor.addmv)
def add_product(bias: Any, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if isinstance(bias, SparseTensor):
        refuse_use("adding a product to it")
    scaled = product(left, right) * alpha
    # With a beta of 0 the bias is not read, so a NaN in it does not spread.
    return scaled if beta == 0 else scaled.add(bias, alpha=beta)


@_takes_sparse(F.linear)
def linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    result = product(x, weight.t())
    return result if bias is None else result + bias


@_takes_sparse(torch.add, Tensor.add)
def add(left: Any, right: Any, *, alpha: float = 1) -> Any:
    scaled = right if alpha == 1 else right * alpha
    return left.add(scaled if isinstance(left, SparseTensor) else scaled.to_dense())


@_takes_sparse(torch.sub, Tensor.sub)
def subtract(left: Any, right: Any, *, alpha: float = 1) -> Any:
    return add(left, right, alpha=-alpha)


@_takes_sparse(torch.mul, Tensor.mul)
def multiply(left: Any, right: Any) -> SparseTensor:
    sparse, other = (left, right) if isinstance(left, SparseTensor) else (right, left)
    return SparseTensor.mul(sparse, other)


@_takes_sparse(sparse_sum)
def total(x: SparseTensor, dim: int | Sequence[int] | None = None) -> Any:
    is_whole = isinstance(dim, Sequence) and len(dim) == x.ndim
    return x.sum(None if is_whole or x.ndim == 1 else dim)


# A real tensor is taken apart by the first method that it meets.
_READS = ("to_dense", "indices", "values", "_indices", "_values")
for _name in (*_READS, "t", "transpose", "coalesce", "to", "float", "double", "detach", "clone", "cpu"):
    _takes_sparse(getattr(Tensor, _name))(getattr(SparseTensor, _name))
for _name in ("div", "neg", "sum"):
    _takes_sparse(getattr(Tensor, _name), getattr(torch, _name))(getattr(SparseTensor, _name))
_takes_sparse(Tensor.T.__get__, Tensor.mT.__get__)(SparseTensor.t)  # type: ignore[attr-defined]
