"""Keeps a graph away from the inputs on which older releases of ONNX Runtime give a wrong result, or crash.

Each guard names the release that mended the kernel, and can go when that is the oldest that Tracemark supports.
"""

import math
from collections.abc import Sequence

import torch

from tracemark.backends.onnx.extremes import may_hold_nan
from tracemark.ir import Builder, Dim, Module, Op, Rewriter, Value, dims
from tracemark.ir.integer_bounds import integer_bounds
from tracemark.ir.types import is_integer, with_axis_replaced
from tracemark.passes.manager import Pass

_INT32 = torch.iinfo(torch.int32)


def _guard_old_kernels(module: Module, rewriter: Rewriter) -> None:
    """Visit each op once. As rules, the guards would match what they had built."""
    for op in [op for op in module.walk() if op.kind in _GUARDS]:
        rewriter.rewrite(op, _GUARDS[op.kind])


GUARD_OLD_KERNELS = Pass("guard-old-kernels", _guard_old_kernels)


def top_k_with_nans(b: Builder, x: Value, *, axis: int, k: Dim, largest: bool) -> tuple[Value, Value]:
    """Build a `top_k` that counts NaN as the largest value. Before 1.32, one NaN leaves even the numbers unsorted.

    NaN is sorted as infinity. That is right but for the order among those two, which a sort by kind gives.
    """
    form = {"axis": axis, "k": k, "largest": largest}
    if not may_hold_nan(x):
        values, positions = b.top_k(x, **form)
        return values, positions
    is_nan = b.is_nan(x)
    keys = b.where(is_nan, math.inf, x)
    peaks, by_value = b.top_k(keys, **form)
    _, by_kind = b.top_k(b.where(is_nan, 2.0, b.cast(b.equal(keys, math.inf), x.dtype)), **form)
    positions = b.where(b.equal(peaks, math.inf), by_kind, by_value)
    return b.gather_elements(x, positions, axis=axis), positions


def _sort_nans(b: Builder, op: Op) -> Sequence[Value] | None:
    return top_k_with_nans(b, op.operands[0], **op.attributes) if may_hold_nan(op.operands[0]) else None


def _keep_nan(b: Builder, op: Op) -> Value | None:
    """Add zero or NaN to an `erf`. Before 1.27, the kernel turns NaN into a number."""
    (x,) = op.operands
    return b.build("add", b.erf(x), b.clip(x, lower=0.0, upper=0.0)).result if may_hold_nan(x) else None


def _is_wide(x: Value) -> bool:
    """Return whether integers may be beyond int32. Sizes are taken not to be."""
    if x.dtype not in (torch.int64, torch.uint32):
        return False
    return any(isinstance(bound, int) and not _INT32.min <= bound <= _INT32.max for bound in integer_bounds(x))


def _choose_by_comparing(b: Builder, op: Op) -> Value | None:
    """Replace the `minimum` or `maximum` of wide integers. Before 1.32, the kernels take their low half as signed."""
    x, y = op.operands
    if not (_is_wide(x) or _is_wide(y)):
        return None
    return b.build("where", b.less(x, y), *((x, y) if op.kind == "minimum" else (y, x))).result


def _rectify_by_comparing(b: Builder, op: Op) -> Value | None:
    """Replace the `relu` of wide integers, which would become such a `maximum`."""
    (x,) = op.operands
    zero = b.tensor(0, x.dtype)
    return b.where(b.less(x, zero), zero, x) if _is_wide(x) else None


def _find_extreme(b: Builder, op: Op) -> Value | None:
    """Look the extreme of wide integers up by its position, as above. Before 1.27, that of no integers is also 0."""
    (x,), is_max = op.operands, op.kind == "reduce_max"
    if not is_integer(x.dtype):
        return None
    identity, is_wide = torch.iinfo(x.dtype).min if is_max else torch.iinfo(x.dtype).max, _is_wide(x)
    may_be_empty = [axis for axis in op["axes"] if not dims.at_most(1, x.shape[axis])]
    if not is_wide and not (identity and may_be_empty):
        return None
    for axis in may_be_empty:
        x = _framed(b, x, axis, 0, 1, identity)
    if not is_wide:
        return b.build(op.kind, x, **op.attributes).result
    for axis in op["axes"]:
        x = b.gather_elements(x, (b.argmax if is_max else b.argmin)(x, axis=axis), axis=axis)
    return x


def _check_divisor(b: Builder, op: Op) -> Value | None:
    """Have an integer division by zero fail in a `gather` before it. Before 1.25, the division kills the process."""
    x, y = op.operands
    if not is_integer(y.dtype):
        return None
    low, high = integer_bounds(y)
    if dims.at_most(1, low) or dims.at_most(high, -1):
        return None
    is_zero = b.equal(b.expand(y, op.result.shape), 0)
    ones = b.gather(b.full((1,), 1, y.dtype), b.cast(is_zero, torch.int64), axis=0)
    return b.build(op.kind, x, b.mul(y, ones), **op.attributes).result


def _pad_before_pooling(b: Builder, op: Op) -> Value | None:
    """Write out the zeros that an `avg_pool` counts, if they differ by side. Before 1.25, it mixes the sides up."""
    if not op["count_padding"] or len({*op["before"], *op["after"]}) == 1:
        return None
    (x,), none = op.operands, (0,) * len(op["kernel"])
    for axis, (before, after) in enumerate(zip(op["before"], op["after"], strict=True), start=2):
        x = _framed(b, x, axis, before, after, 0.0)
    return b.build(op.kind, x, **{**op.attributes, "before": none, "after": none, "count_padding": False}).result


def _zero_empty_products(b: Builder, op: Op) -> Value | None:
    """Give zeros for a batch of products that sum over nothing. Before 1.32, the kernel may fill only the first."""
    x, y = op.operands
    if y.rank == 2 or any(dims.at_most(size, x.shape[-1]) for size in (1, *op.result.shape)):
        return None
    has_terms = b.less(0, b.tensor(x.shape[-1], torch.int64))
    return b.build("where", has_terms, b.matmul(x, y), b.tensor(0, x.dtype)).result


def _framed(b: Builder, x: Value, axis: int, before: int, after: int, fill: float) -> Value:
    """Pad by a `concat`. ONNX Runtime would fold a `pad` back into a pool."""
    start, end = ([b.full(with_axis_replaced(x.shape, axis, n), fill, x.dtype)] if n else [] for n in (before, after))
    return b.concat([*start, x, *end], axis)


_GUARDS = {
    "top_k": _sort_nans,
    "erf": _keep_nan,
    "relu": _rectify_by_comparing,
    "matmul": _zero_empty_products,
    "avg_pool": _pad_before_pooling,
    **dict.fromkeys(("minimum", "maximum"), _choose_by_comparing),
    **dict.fromkeys(("reduce_min", "reduce_max"), _find_extreme),
    **dict.fromkeys(("div", "remainder", "fmod"), _check_divisor),
}
