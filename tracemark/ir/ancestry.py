"""Tells what the layers that a tensor comes from imply about it."""

from collections.abc import Iterator

from tracemark.ir import dims
from tracemark.ir.dims import Dim
from tracemark.ir.graph import Op, Value

_WINDOWED = ("conv", "max_pool", "avg_pool")
_DEEPEST_SEARCH = 32


def is_never_empty(x: Value, axis: int) -> bool:
    """Return whether the axis has elements, by its range or as the side of a convolution's or a pool's result.

    Those layers refuse an input that is too small for one window.
    """
    size = x.shape[axis]
    if dims.at_most(1, size):
        return True
    for _ in range(_DEEPEST_SEARCH):
        if x.op is None:
            break
        if x.op.kind in _WINDOWED and size in x.shape[2:]:
            return True
        x = next((operand for operand in x.op.operands if size in operand.shape), x)
    return False


def costs_at_least(x: Value, products: int) -> bool:
    """Return whether a layer that serves `x` alone does that many multiplications for each element of `x`."""
    return any(dims.at_most(products * x.type.numel, _products(op)) for op in _serving_only(x, _DEEPEST_SEARCH))


def _serving_only(x: Value, depth: int) -> Iterator[Op]:
    if x.op and len(x.users) == 1 and depth:
        yield x.op
        for operand in dict.fromkeys(x.op.operands):
            yield from _serving_only(operand, depth - 1)


def _products(op: Op) -> Dim:
    if op.kind == "conv":
        return op.result.type.numel * dims.product(op.operands[1].shape[1:])
    return op.result.type.numel * op.operands[0].shape[-1] if op.kind in ("matmul", "linear") else 0
