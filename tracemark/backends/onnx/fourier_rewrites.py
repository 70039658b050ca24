"""Keeps Fourier transforms accurate at lengths that are not powers of two.

There, ONNX Runtime's float32 kernel is five times slower, and its error grows with the length: 5e-4 of a typical
coefficient at 400 points, and 2e-2 at 16,000.
"""

import torch

from tracemark.ir import Builder, Op, Rules, Value
from tracemark.ir.ops.fourier import DFT

RULES = Rules()

_LONGEST_AS_MATMUL = 512


@RULES.on("dft")
def avoid_inaccurate_kernel(b: Builder, op: Op) -> Value | None:
    (x,) = op.operands
    length = x.shape[op["axis"]]
    if isinstance(length, int) and length.bit_count() == 1:
        return None
    if isinstance(length, int) and length <= _LONGEST_AS_MATMUL:
        return as_matmul(b, x, op["axis"], length, op["onesided"])
    return None if x.dtype == torch.float64 else b.cast(b.dft(b.cast(x, torch.float64), **op.attributes), x.dtype)


def as_matmul(b: Builder, x: Value, axis: int, length: int, onesided: bool) -> Value:
    """The transform is linear, so the rows of its matrix are the transforms of unit impulses."""
    numbers = length if x.shape[-1] == 1 else 2 * length
    impulses = torch.eye(numbers, dtype=x.dtype, device="cpu").reshape(numbers, length, -1)
    matrix = DFT.evaluate(impulses, axis=1, onesided=onesided).flatten(1)
    signals = b.move_axis(x, axis, -2)
    batch = signals.shape[:-2]
    spectra = b.matmul(b.reshape(signals, (*(batch or (1,)), numbers)), b.constant(matrix))
    return b.move_axis(b.reshape(spectra, (*batch, matrix.shape[1] // 2, 2)), -2, axis)
