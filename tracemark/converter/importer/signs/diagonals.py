"""Tells whether a model builds a matrix to be diagonal, whichever of the many ways it takes to do so."""

from functools import cache

import torch

from tracemark.errors import ExecutionError
from tracemark.ir import Builder, Dim, Value, dims, interpreter
from tracemark.ir.attributes import map_dims
from tracemark.ir.matching import REARRANGING

_FOLLOWED = frozenset(
    {*REARRANGING, "constant", "size", "range", "concat", "flip", "pad", "matmul"}
    | {"gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd"}
)
_DEEPEST = 40
"""How many ops back a matrix is followed."""


def is_built_diagonal(matrices: Value) -> bool:
    """Return whether the matrices are diagonal when the data that they are built from is noise.

    That is only evidence, so a caller that relies on it also calls `require_diagonal`.
    """
    generator = torch.Generator().manual_seed(0)

    @cache
    def sample(value: Value, depth: int) -> torch.Tensor:
        op = value.op
        if op and op.kind == "cond":
            return sample(op.regions[0].results[op.results.index(value)], depth + 1)
        if op and depth < _DEEPEST and (op.definition.elementwise or op.kind in _FOLLOWED):
            attributes = {name: map_dims(one, _sample_size) for name, one in op.attributes.items()}
            operands = [sample(one, depth + 1) for one in op.operands]
            (result,) = interpreter.evaluate(op.definition, attributes, op.origins, *operands)
            return result.nan_to_num(1.0, 1.0, 1.0) if result.is_floating_point() else result
        noise = torch.rand([_sample_size(size) for size in value.shape], generator=generator, device="cpu")
        return (noise + 1 if value.dtype.is_floating_point else noise).to(value.dtype)

    try:
        sampled = sample(matrices, 0)
    except (RuntimeError, IndexError, ExecutionError):
        return False
    return not (sampled.triu(1).any() or sampled.tril(-1).any())


def _sample_size(size: Dim) -> int:
    values = {one: one.example or int(min(max(one.lower, 2), one.upper)) for one in dims.symbols(size)}
    sampled = dims.substitute(size, values)
    assert isinstance(sampled, int)
    return sampled


def require_diagonal(b: Builder, matrices: Value, message: str) -> None:
    is_off = b.logical_not(b.equal(b.iota(matrices.shape[-2], 0, 2), b.iota(matrices.shape[-1], 1, 2)))
    strays = b.cast(b.logical_and(is_off, b.less(0.0, b.abs(matrices))), torch.float32)
    b.require(b.equal(b.reshape(b.reduce_sum(b.flatten(strays), axes=(0,)), ()), 0.0), message=message)
