"""Runs IR in its true precisions. On a CPU, ONNX Runtime computes 16-bit ops in float32, which hides overflow."""

from collections.abc import Callable

import torch

from tracemark.ir import Op
from tracemark.ir.constants import Constant, Recipe
from tracemark.ir.interpreter import Tensors
from tracemark.ir.ops.quantization import Dequantize, kernel_block
from tracemark.ir.types import is_half

_ACCUMULATING = ("matmul", "linear", "conv", "conv_transpose")


class Simulation:
    """A hook for the interpreter. With `remember`, it computes each derived weight once for all its runs."""

    def __init__(self, remember: bool = False) -> None:
        self._weights: dict[Constant, torch.Tensor] | None = {} if remember else None

    def __call__(self, op: Op, operands: Tensors, compute: Callable[..., Tensors]) -> Tensors:
        if op.kind == "constant" and self._weights is not None and isinstance(weight := op["value"], Recipe):
            if weight not in self._weights:
                self._weights[weight] = weight.tensor()
            return (self._weights[weight],)
        if op.kind in _ACCUMULATING and is_half(op.result.dtype):
            # Kernels accumulate in float32 and round once. So does this, and faster than torch's 16-bit CPU kernels.
            return (compute(*(operand.float() for operand in operands))[0].to(op.result.dtype),)
        if op.kind == "quantized_linear" and op["activations"] == "float":
            x, codes, scales, *bias = operands
            weight = Dequantize.evaluate(codes, scales, axis=scales.ndim - 1, bits=op["bits"])
            block = kernel_block(op.operands[1].type, op.operands[2].type) if codes.dtype == torch.int8 else None
            given = _rounded_by_block(x.float(), block) if block else x.float()
            return (torch.nn.functional.linear(given, weight.float(), *(one.float() for one in bias)).to(x.dtype),)
        return compute(*operands)


def _rounded_by_block(x: torch.Tensor, block: int) -> torch.Tensor:
    """ONNX Runtime's kernel for integer weights rounds the activations too, so a budget must allow for that."""
    blocks = x.unflatten(-1, (x.shape[-1] // block, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return torch.flatten((blocks / scales).round() * scales, -2)
