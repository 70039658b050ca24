"""Gathers and scatters."""

import math

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.types import is_half

_OP_TYPES = {
    "gather": "Gather",
    "gather_elements": "GatherElements",
    "gather_nd": "GatherND",
    "scatter_nd": "ScatterND",
    "nonzero": "NonZero",
}


@emits(*_OP_TYPES)
def direct(w: NodeWriter, op: Op, *operands: str, **attributes: int) -> str:
    return w.node(_OP_TYPES[op.kind], *operands, **attributes)


def _reducing_dtype(dtype: torch.dtype) -> torch.dtype:
    """ONNX Runtime can move 16-bit floats and bools, but lacks reductions for them."""
    return torch.float32 if is_half(dtype) else torch.int32 if dtype == torch.bool else dtype


@emits("scatter_elements")
def scatter_elements(w: NodeWriter, op: Op, x: str, indices: str, updates: str, *, axis: int, reduction: str) -> str:
    if reduction == "none":
        return w.node("ScatterElements", x, indices, updates, axis=axis)
    dtype = _reducing_dtype(op.result.dtype)
    if dtype != op.result.dtype:
        x, updates = w.cast(x, dtype), w.cast(updates, dtype)
    result = w.node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    if reduction in ("max", "min") and dtype.is_floating_point:
        # Whether a NaN survives the kernel's comparison depends on the order, so NaNs are tracked on their own.
        old, new = (w.cast(w.node("IsNaN", one), torch.int32) for one in (x, updates))
        met_nan = w.node("ScatterElements", old, indices, new, axis=axis, reduction="max")
        result = w.node("Where", w.cast(met_nan, torch.bool), w.scalar(math.nan, dtype), result)
    return result if dtype == op.result.dtype else w.cast(result, op.result.dtype)
