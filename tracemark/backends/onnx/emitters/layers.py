"""Layers that ONNX has one operator for, each with a test of where ONNX Runtime's kernel matches torch."""

from collections.abc import Callable

import torch

from tracemark.backends.onnx.nodes import NodeWriter, emits
from tracemark.ir import Op
from tracemark.ir.ops.recurrent import GATE_COUNTS

_VOLUME_SAMPLING_OPSET = 20


def layer_kernels(opset: int) -> dict[str, Callable[[Op], bool]]:
    def samples_exactly(op: Op) -> bool:
        if op.result.dtype == torch.float64 or (op.result.rank != 4 and opset < _VOLUME_SAMPLING_OPSET):
            return False
        # The kernel cannot reflect within an axis of size 1, and clamps a cubic's centre where torch clamps its taps.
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
def instance_norm(w: NodeWriter, op: Op, *operands: str, epsilon: float) -> str:
    return w.node("InstanceNormalization", *operands, epsilon=epsilon)


@emits("grid_sample")
def grid_sample(w: NodeWriter, op: Op, x: str, grid: str, *, mode: str, padding: str, align_corners: bool) -> str:
    name = f"bi{mode}" if w.opset < _VOLUME_SAMPLING_OPSET and mode != "nearest" else mode
    return w.node("GridSample", x, grid, mode=name, padding_mode=padding, align_corners=int(align_corners))


@emits("recurrent")
def recurrent(w: NodeWriter, op: Op, *operands: str, cell: str) -> list[str]:
    directions, gate_rows, _ = op.operands[2].shape
    is_plain = GATE_COUNTS[cell] == 1
    return w.nodes(
        "RNN" if is_plain else cell.upper(),
        *operands[:4],
        "",
        *operands[4:],
        outputs=len(op.results),
        hidden_size=gate_rows // GATE_COUNTS[cell],
        direction="forward" if directions == 1 else "bidirectional",
        activations=[cell.title()] * (1 if directions == 1 else 2) if is_plain else None,
        linear_before_reset=1 if cell == "gru" else None,
    )
