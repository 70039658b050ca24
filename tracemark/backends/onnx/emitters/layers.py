"""Composite layers that ONNX has one operator for, and the cases in which ONNX Runtime's kernels match torch."""

from collections.abc import Callable

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op, dims
from tracemark.passes.target import Quirk

_VOLUME_SAMPLING_OPSET = 20
_MOST_UNCENTRED_PIXELS = 2**10


def layer_kernels(opset: int) -> dict[str, Callable[[Op], bool]]:
    def samples_exactly(op: Op) -> bool:
        if op.result.dtype == torch.float64 or (op.result.rank != 4 and opset < _VOLUME_SAMPLING_OPSET):
            return False
        # The kernel cannot reflect within an axis of size 1, and is inexact for a cubic far beyond the border.
        return bool(op["padding"] == "zeros" or (op["padding"] == "border" and op["mode"] != "cubic"))

    def has_recurrent_kernel(op: Op) -> bool:
        is_projected = len(op.operands) == 7
        return op.results[0].dtype != torch.float64 and not is_projected and op.operands[2].type.is_static

    return {
        "instance_norm": lambda op: op.result.dtype != torch.float64,
        "grid_sample": samples_exactly,
        "recurrent": has_recurrent_kernel,
    }


@emits("instance_norm")
def instance_norm(w: NodeWriter, op: Op, x: str, weight: str, bias: str, *, epsilon: float) -> str:
    """The kernel's mean drifts, which shows where it dwarfs the spread. A rough mean taken off first leaves none."""
    if Quirk.SERIAL_SUMS in w.quirks and not dims.at_most(dims.product(op.result.shape[2:]), _MOST_UNCENTRED_PIXELS):
        x = w.node("Sub", x, w.node("ReduceMean", x, w.ints(range(2, op.result.rank))))
    return w.node("InstanceNormalization", x, weight, bias, epsilon=epsilon)


@emits("grid_sample")
def grid_sample(w: NodeWriter, op: Op, x: str, grid: str, *, mode: str, padding: str, align_corners: bool) -> str:
    if padding == "border":
        # The kernel finds its weights before it clamps, and far from the image they lose all precision.
        grid = w.node("Clip", grid, w.scalar(-1.0, op.result.dtype), w.scalar(1.0, op.result.dtype))
    name = f"bi{mode}" if w.opset < _VOLUME_SAMPLING_OPSET and mode != "nearest" else mode
    return w.node("GridSample", x, grid, mode=name, padding_mode=padding, align_corners=int(align_corners))
