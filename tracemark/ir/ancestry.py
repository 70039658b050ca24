"""Tells what the layers that a tensor comes from imply about it."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate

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
    """Return whether the layers that serve `x` alone do that many multiplications for each of its elements.

    This is an estimate from the sizes of the example inputs, so it may choose only between equally right forms.
    """
    elements = dims.example(x.type.numel)
    layers = serving_only(x.op) if x.op and len(x.users) == 1 else ()
    totals = accumulate(dims.example(_products(op)) or 0 for op in layers)
    return elements is not None and any(total >= products * elements for total in totals)


def serving_only(last: Op) -> Iterator[Op]:
    """Yield the op, and then those that would be dead without it, nearest first."""
    yield last
    found: set[object] = {last}
    pending = deque(last.operands)
    while pending:
        op = pending.popleft().op
        if op and op not in found and all(found.issuperset(result.users) for result in op.results):
            found.add(op)
            pending += op.operands
            yield op


def _products(op: Op) -> Dim:
    if op.kind == "conv":
        return op.result.type.numel * dims.product(op.operands[1].shape[1:])
    return op.result.type.numel * op.operands[0].shape[-1] if op.kind in ("matmul", "linear") else 0
